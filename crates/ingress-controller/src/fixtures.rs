//! What the unit tests share.

use crate::api::{Invalid, Strings};
use crate::config::{ClusterSettings, Settings};

pub(crate) fn settings() -> ClusterSettings {
    ClusterSettings { namespace: "knative-serving".to_owned(), domain: "cluster.local".to_owned() }
}

pub(crate) fn strings(pairs: &[(&str, &str)]) -> Strings {
    pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}

pub(crate) fn parse<T: Settings>(data: &[(&str, &str)]) -> Result<T, Invalid> {
    T::parse(&strings(data), &settings())
}
