//! Estimates the memory that JSON's maps and arrays take once decoded. Its length says little about
//! that: the eight bytes `{"a":0},` become a map of 640.

use std::io::BufRead;

/// The first node of a `BTreeMap` of `serde_json::Value`s, or a struct.
const MAP: usize = 640;

/// The smallest allocation of a `Vec` of them.
const ARRAY: usize = 128;

/// Each further entry of either, with its spare capacity.
const ENTRY: usize = 64;

/// No byte of valid JSON adds more than this.
const MOST_PER_BYTE: usize = 256;

/// Whether they take over `limit` bytes. Two quick upper bounds spare most JSON the scan.
pub(super) fn exceeds(json: &[u8], limit: usize) -> bool {
    let count = |byte| memchr::memchr_iter(byte, json).count();
    json.len() > limit / MOST_PER_BYTE
        && count(b'{') * MAP + count(b'[') * ARRAY + count(b',') * ENTRY > limit
        && estimate(json) > limit
}

fn estimate(mut json: &[u8]) -> usize {
    let mut size = 0_usize;
    while let [byte, rest @ ..] = json {
        json = rest;
        let more = match (byte, rest) {
            (b'"', _) => {
                json = after_string(rest);
                0
            }
            // `managedFields` are full of these, which allocate nothing.
            (b':', [b'{', b'}', after @ ..]) => {
                json = after;
                0
            }
            (b'{', _) => MAP,
            (b'[', _) => ARRAY,
            (b',', _) => ENTRY,
            _ => 0,
        };
        size = size.saturating_add(more);
    }
    size
}

/// What follows the first quote that is not escaped.
fn after_string(mut json: &[u8]) -> &[u8] {
    loop {
        let start = json;
        let length = json.skip_until(b'"').unwrap_or_default();
        let backslashes = start[..length].iter().rev().skip(1).take_while(|byte| **byte == b'\\');
        if backslashes.count().is_multiple_of(2) {
            return json;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_outside_strings_counts() {
        for (json, size) in [
            (r#"{"a":[1,{}],"b":{}}"#, 2 * MAP + ARRAY + 2 * ENTRY),
            (r#""{[,\"{\u003c""#, 0),
            (r#"["\\",{"":0}]"#, ARRAY + ENTRY + MAP),
            (r#"["{\""#, ARRAY),
        ] {
            assert_eq!(estimate(json.as_bytes()), size, "{json}");
        }
    }
}
