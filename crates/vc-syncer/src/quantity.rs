//! Kubernetes' quantities, such as `500m` and `2Gi`.

/// The amount in thousandths, unless it is negative or no quantity.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the range is checked")]
pub(crate) fn thousandths(text: &str) -> Option<u128> {
    let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let position =
        |suffixes: &[&str]| (0..).zip(suffixes).find(|(_, it)| **it == suffix).map(|it| it.0);
    let unit = match position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        Some(power) => 1000.0 * 1024_f64.powi(power + 1),
        None => 1000_f64.powi(position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"])? - 2),
    };
    let amount = (number.parse::<f64>().ok()? * unit).round();
    (0.0..1e24).contains(&amount).then_some(amount as u128)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_each_of_their_forms() {
        let read = ["2", "500m", "0.1", "1k", "1e3", "1Ki", "1.5Gi"].map(thousandths);
        let expected = [2000, 500, 100, 1_000_000, 1_000_000, 1_024_000, 1_610_612_736_000];
        assert_eq!(read, expected.map(Some));
        assert_eq!(["", "-1", "1GB", "Gi", "NaN", "1e99"].map(thousandths), [None; 6]);
    }
}
