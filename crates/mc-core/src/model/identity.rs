use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::InvalidValue;
use crate::names;

/// Which cluster of which clusterset.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity {
    /// The cluster.
    pub cluster: ClusterId,
    /// The clusterset that it belongs to.
    pub clusterset: ClusterSetId,
}

/// A cluster's id. It labels imported objects, so it is a legal label value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClusterId(Arc<str>);

impl ClusterId {
    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ClusterId {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        if !names::is_label_value(text) {
            let rule = "a cluster id: up to 63 letters, digits, '-', '_' or '.', \
                        with a letter or digit at each end";
            return Err(InvalidValue::new(text, rule));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A clusterset's id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClusterSetId(Arc<str>);

impl ClusterSetId {
    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ClusterSetId {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let printable = text.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
        if !printable || text.trim() != text || !(1..=1024).contains(&text.len()) {
            let rule = "a clusterset id: up to 1024 printable ASCII characters, \
                        with no space at either end";
            return Err(InvalidValue::new(text, rule));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for ClusterSetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
