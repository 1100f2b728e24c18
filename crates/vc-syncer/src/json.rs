//! Reads and edits objects as JSON, so that fields we have never heard of survive. A path is
//! field names with dots between. Nothing here panics, whatever shape the object has.

use serde_json::{Map, Value};

pub(crate) trait Json {
    /// The value at `path`, or `Null` if it is absent.
    fn at(&self, path: &str) -> &Value;

    fn at_mut(&mut self, path: &str) -> Option<&mut Value>;

    /// Sets the entry `key`, which may have dots, of the map at `path`. `Null` removes it.
    fn put(&mut self, path: &str, key: &str, value: impl Into<Value>);

    fn has(&self, path: &str) -> bool {
        !self.at(path).is_null()
    }

    /// The string at `path`, or `""` if it is absent.
    fn text(&self, path: &str) -> &str {
        self.at(path).as_str().unwrap_or_default()
    }

    fn items(&self, path: &str) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    fn items_mut(&mut self, path: &str) -> &mut [Value] {
        self.at_mut(path).and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
    }

    fn entries(&self, path: &str) -> impl Iterator<Item = (&String, &Value)> {
        self.at(path).as_object().into_iter().flatten()
    }

    /// Sets the value at `path`. `Null` removes it.
    fn set(&mut self, path: &str, value: impl Into<Value>) {
        let (parent, key) = path.rsplit_once('.').unwrap_or(("", path));
        self.put(parent, key, value);
    }

    /// Sets the list at `path`. An empty list is left out, as the API server does.
    fn set_items(&mut self, path: &str, items: impl IntoIterator<Item = Value>) {
        let items = Vec::from_iter(items);
        self.set(path, (!items.is_empty()).then_some(items));
    }

    fn retain(&mut self, path: &str, mut keep: impl FnMut(&Value) -> bool) {
        if let Some(Value::Array(items)) = self.at_mut(path).map(Value::take) {
            self.set_items(path, items.into_iter().filter(|item| keep(item)));
        }
    }

    fn clear(&mut self, parent: &str, keys: &[&str]) {
        keys.iter().for_each(|key| self.put(parent, key, Value::Null));
    }

    /// Copies the value at `path` from `other`, or removes it if `other` has none.
    fn copy_from(&mut self, other: &Value, path: &str) {
        let value = other.at(path);
        if value.is_null() || value != self.at(path) {
            self.set(path, value.clone());
        }
    }

    /// The item of the list at `path` whose `field` is `value`.
    fn item(&self, path: &str, field: &str, value: &str) -> Option<&Value> {
        self.items(path).iter().find(|item| item.text(field) == value)
    }

    fn name(&self) -> &str {
        self.text("metadata.name")
    }

    fn namespace(&self) -> &str {
        self.text("metadata.namespace")
    }

    fn uid(&self) -> &str {
        self.text("metadata.uid")
    }

    fn is_terminating(&self) -> bool {
        self.has("metadata.deletionTimestamp")
    }

    fn label(&self, key: &str) -> &str {
        self.at(LABELS)[key].as_str().unwrap_or_default()
    }

    fn annotation(&self, key: &str) -> &str {
        self.at(ANNOTATIONS)[key].as_str().unwrap_or_default()
    }
}

pub(crate) const LABELS: &str = "metadata.labels";
pub(crate) const ANNOTATIONS: &str = "metadata.annotations";

impl Json for Value {
    fn at(&self, path: &str) -> &Value {
        fields(path).fold(self, |value, field| &value[field])
    }

    fn at_mut(&mut self, path: &str) -> Option<&mut Value> {
        fields(path).try_fold(self, |value, field| value.get_mut(field))
    }

    fn put(&mut self, path: &str, key: &str, value: impl Into<Value>) {
        match value.into() {
            Value::Null => {
                self.at_mut(path).and_then(Value::as_object_mut).map(|map| map.remove(key));
            }
            value => {
                let place = fields(path).chain([key]).fold(self, |parent, field| {
                    if !parent.is_object() {
                        *parent = Map::new().into();
                    }
                    &mut parent[field]
                });
                *place = value;
            }
        }
    }
}

fn fields(path: &str) -> impl Iterator<Item = &str> {
    // A `char` pattern sets up a search for each field, which is slower on such short texts.
    path.split(['.']).filter(|field| !field.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_object_of_any_shape_can_be_read_and_edited() {
        for mut object in [json!(null), json!(7), json!({"spec": []}), json!({"spec": {"a": "b"}})]
        {
            assert_eq!((object.text("spec.a.b"), object.items("spec.a").len()), ("", 0));
            object.set("spec.a.gone", Value::Null);
            object.put("spec.a", "b.c", 1);
            assert_eq!(object, json!({"spec": {"a": {"b.c": 1}}}));
        }
    }
}
