//! Finds a request path that a ClusterIngress's regular expression matches, for its probe.

use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, Hir, HirKind};

const LONGEST: usize = 2048;

/// What a path may have without escapes, but for letters and digits.
const PUNCTUATION: &[u8] = b"-_~.!$&'()*+,;=:@/";

pub(super) fn example_of(regex: &str) -> Option<String> {
    let hir = ParserBuilder::new().unicode(false).utf8(false).build().parse(regex).ok()?;
    let mut path = String::new();
    append(&hir, &mut path)?;
    Some(path).filter(|path| !path.is_empty())
}

fn fits(path: &str, byte: u8) -> bool {
    match path.len() {
        0 => byte == b'/',
        length => length < LONGEST && (byte.is_ascii_alphanumeric() || PUNCTUATION.contains(&byte)),
    }
}

/// Appends the shortest match that it finds. After a failure `path` is as it was.
fn append(hir: &Hir, path: &mut String) -> Option<()> {
    let before = path.len();
    let appended = match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => Some(()),
        HirKind::Literal(literal) => {
            literal.0.iter().try_for_each(|&byte| fits(path, byte).then(|| path.push(byte.into())))
        }
        HirKind::Class(class) => {
            let class = match class {
                Class::Bytes(class) => class.clone(),
                Class::Unicode(class) => class.to_byte_class()?,
            };
            let bytes = class.iter().flat_map(|range| range.start()..=range.end());
            let best = bytes.filter(|byte| fits(path, *byte)).max_by_key(u8::is_ascii_alphanumeric);
            best.map(|byte| path.push(byte.into()))
        }
        // An optional start may be what gives the path its slash.
        HirKind::Repetition(repetition) if repetition.min == 0 => {
            if path.is_empty() && repetition.max != Some(0) {
                append(&repetition.sub, path);
            }
            Some(())
        }
        HirKind::Repetition(repetition) if hir.properties().minimum_len() == Some(0) => {
            append(&repetition.sub, path)
        }
        HirKind::Repetition(repetition) => {
            (0..repetition.min).try_for_each(|_| append(&repetition.sub, path))
        }
        HirKind::Capture(capture) => append(&capture.sub, path),
        HirKind::Concat(parts) => parts.iter().try_for_each(|part| append(part, path)),
        HirKind::Alternation(choices) => choices.iter().find_map(|choice| append(choice, path)),
    };
    if appended.is_none() {
        path.truncate(before);
    }
    appended
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_example_is_a_path_that_matches() {
        for (regex, expected) in [
            ("^/pets/(.*?)?$", Some("/pets/")),
            (r"/v\d+/(cats|dogs)/[^/]{2}", Some("/v9/cats/zz")),
            (r".*\.json", Some("/.json")),
            ("(old|/new)/a", Some("/new/a")),
            ("/(a?){1000000000}", Some("/")),
            ("/((a{1000}){1000}){1000}", None),
            ("api", None),
            ("/a b", None),
            ("/(", None),
        ] {
            assert_eq!(example_of(regex).as_deref(), expected, "{regex}");
        }
    }
}
