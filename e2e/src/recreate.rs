//! Restores objects as Velero does: through the API, so that they get new uids.

use anyhow::Result;
use axum::http::Method;
use serde_json::{Value, json};

use crate::chaos::key_of;
use crate::{Cluster, Kind, eventually, kinds};

/// The metadata that a backup brings back.
const KEPT: [&str; 6] =
    ["name", "namespace", "labels", "annotations", "finalizers", "managedFields"];

impl Cluster {
    /// Removes the objects of these `kinds` that are `chosen`, and creates them again in that order,
    /// with new uids and no owners, status or node. No finalizer gets to act.
    pub async fn recreate(
        &self,
        kinds: &[Kind<'_>],
        chosen: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        let mut backup = Vec::new();
        for &kind in kinds {
            for object in self.list(kind, "", "").await? {
                // A list leaves out the kind.
                let object = kind.object(&key_of(&object), object);
                backup.extend(chosen(&object).then_some((kind, object)));
            }
        }
        for (kind, object) in backup.iter().rev() {
            let key = key_of(object);
            eventually(&format!("the removal of {key}"), async || self.remove(*kind, &key).await)
                .await?;
        }
        for (kind, mut object) in backup {
            if !object["metadata"]["deletionTimestamp"].is_null() {
                continue;
            }
            if let Some(metadata) = object["metadata"].as_object_mut() {
                metadata.retain(|field, _| KEPT.contains(&field.as_str()));
            }
            object.as_object_mut().map(|fields| fields.remove("status"));
            for cleared in ["/spec/claimRef/uid", "/spec/nodeName"] {
                object.pointer_mut(cleared).map(Value::take);
            }
            self.create_with_managers(kind, &object).await?;
        }
        Ok(())
    }

    /// Creates `object`, and then restores the `managedFields` that it had.
    async fn create_with_managers(&self, kind: Kind<'_>, object: &Value) -> Result<Value> {
        let path = kind.requests(object["metadata"]["namespace"].as_str()).url_path;
        self.call(Method::POST, &path, object.to_string()).await?;
        let managers = json!({"metadata": {"managedFields": object["metadata"]["managedFields"]}});
        self.patch(kind, &key_of(object), managers).await
    }

    async fn remove(&self, kind: Kind<'_>, key: &str) -> Result<()> {
        if !self.has(kind, key).await? {
            return Ok(());
        }
        self.patch(kind, key, json!({"metadata": {"finalizers": null}})).await?;
        self.delete_within(kind, key, 0).await?;
        if kind.1 == kinds::NAMESPACE.1 {
            let mut namespace = self.get(kind, key).await?;
            namespace["spec"] = json!({});
            let path = format!("/api/v1/namespaces/{key}/finalize");
            self.call(Method::PUT, &path, namespace.to_string()).await?;
        }
        anyhow::ensure!(!self.has(kind, key).await?, "it is still there");
        Ok(())
    }
}
