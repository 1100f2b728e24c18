//! Deletes services and namespaces. Cloud Map itself refuses to delete one that is not empty.

use mc_core::model::ClusterSetId;
use mc_core::names;
use mc_runtime::writer::External;
use serde_json::{Value, json};

use super::rates::Call;
use super::{CloudMap, Error, Namespace, ServiceRef};

/// The description that marks a namespace or service as created by `clusterset`. Lists return
/// descriptions, whereas tags would need another call and another permission.
pub(crate) fn owner_marker(clusterset: &ClusterSetId) -> String {
    let clusterset = names::shorten(clusterset.as_str(), 256);
    format!("Made by cloudmap-mcs (mark 1) for the clusterset {clusterset}")
}

impl CloudMap {
    /// Returns whether the service is gone. It stays if it has just gained an instance.
    pub(crate) async fn delete_service(&self, service: &ServiceRef) -> Result<bool, Error> {
        let (name, states) =
            (&service.key.to_string(), &|| [json!({"name": service.key.name}), Value::Null]);
        let change = External { kind: "CloudMapService", verb: "delete", name, states };
        let send = || self.client.delete_service().id(&service.id).send();
        let deleted = self.write(Call::DeleteService, change, send).await;
        self.catalog.forget(&service.key, &service.namespace);
        is_gone(deleted)
    }

    /// Returns whether the namespace is gone. It stays if it has just gained a service.
    pub(crate) async fn delete_namespace(&self, namespace: &Namespace) -> Result<bool, Error> {
        let name = &namespace.name;
        let states = &|| [json!({"name": name}), Value::Null];
        let change = External { kind: "CloudMapNamespace", verb: "delete", name, states };
        let send = || self.client.delete_namespace().id(&namespace.id).send();
        let deleted = async {
            let reply = self.write(Call::DeleteNamespace, change, send).await?;
            self.finish(reply.and_then(|reply| reply.operation_id), None).await
        };
        is_gone(deleted.await)
    }
}

/// Every cluster tries the same delete at about the same time, so losing the race is no error.
fn is_gone<T>(deleted: Result<T, Error>) -> Result<bool, Error> {
    match deleted {
        Ok(_) | Err(Error::NotFound(_)) => Ok(true),
        Err(Error::InUse | Error::Busy { .. }) => Ok(false),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_mark_on_existing_services_is_still_ours() {
        let mark = super::owner_marker(&"production".parse().unwrap());
        assert_eq!(mark, "Made by cloudmap-mcs (mark 1) for the clusterset production");
    }
}
