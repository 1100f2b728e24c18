//! Keeps passwords out of what people read.

use serde_json::Value;

/// The annotation in which kubectl keeps a copy of the whole object, passwords included.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Replaces each password in `value` with what `mask` makes of it: the text of a field with
/// `password` in its name, and the login and the query of a URL.
pub fn passwords(value: &mut Value, mask: &impl Fn(&str) -> String) {
    match value {
        Value::Object(fields) => {
            // A misplaced colon or space in YAML makes a password part of a key or another value.
            *fields = std::mem::take(fields)
                .into_iter()
                .map(|(name, value)| (after_the_word(name, mask), value))
                .collect();
            for (name, value) in fields {
                let is_secret = name.to_lowercase().contains("password") || name == LAST_APPLIED;
                match value {
                    Value::String(text) if is_secret => *text = mask(text),
                    other => passwords(other, mask),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| passwords(item, mask)),
        Value::String(text) => {
            *text = after_the_word(std::mem::take(text), mask);
            let start = text.find("://").map_or(0, |scheme| scheme + 3);
            // Signed URLs and access tokens go in the query. With an `@` after it, the `?` may be
            // in a password instead.
            if let Some(query) = text[start..].find('?').filter(|_| start > 0) {
                let secret =
                    if text[start + query..].contains('@') { start.. } else { start + query + 1.. };
                text.replace_range(secret.clone(), &mask(&text[secret]));
            }
            let login = text[start..].rsplit_once('@').map(|(login, _)| login.to_owned());
            // Without a scheme, the `@` may belong to an email address or an image digest.
            if let Some(login) =
                login.filter(|login| start > 0 || (login.contains(':') && !text.contains("@sha")))
            {
                text.replace_range(start..start + login.len(), &mask(&login));
            }
        }
        _ => {}
    }
}

/// `text` with what follows `password…:` or `password…=` masked.
fn after_the_word(text: String, mask: &impl Fn(&str) -> String) -> String {
    let word = text.to_ascii_lowercase().find("password");
    match word.and_then(|word| Some(word + text[word..].find([':', '='])? + 1)) {
        Some(start) => format!("{}{}", &text[..start], mask(&text[start..])),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_password_that_has_slipped_out_of_its_field_is_masked() {
        let mut value = json!({"userName": "me passwordBase64:p", "passwordBase64:p": ""});
        passwords(&mut value, &|_| "*".to_owned());
        assert_eq!(value, json!({"userName": "me passwordBase64:*", "passwordBase64:*": "*"}));
    }

    #[test]
    fn fields_and_logins_are_masked_and_nothing_else() {
        let harmless = ["me@a.test", "a.test:5000/b:1@sha256:0", "http://a.test/"];
        let mut value = json!([{"passwordBase64": "p", LAST_APPLIED: "{}"}, "http://u:p/@@a.test/b", "u:p@a.test", harmless]);
        passwords(&mut value, &|_| "*".to_owned());
        assert_eq!(
            value,
            json!([{"passwordBase64": "*", LAST_APPLIED: "*"}, "http://*@a.test/b", "*@a.test", harmless])
        );
    }

    #[test]
    fn a_urls_query_is_masked() {
        let mut value = json!([
            "http://a.test/b?token=t",
            "http://u:p?@a.test?t",
            "http://a.test?me=a@b&t",
            "why?"
        ]);
        passwords(&mut value, &|_| "*".to_owned());
        assert_eq!(value, json!(["http://a.test/b?*", "http://*", "http://*", "why?"]));
    }

    #[test]
    fn fuzz_what_is_masked() {
        mc_fuzz::text(&["http://me:hunter2@a.test/b", "İ passwordBase64: hunter2"], |text| {
            let mut value = json!({"password": text, "other": text});
            passwords(&mut value, &|_| "*".to_owned());
            assert_eq!(value["password"], "*");
            value["other"] == text
        });
    }
}
