//! Reads from the API server that go past the cache.

use kube::api::{GetParams, ListParams, ObjectList};
use mc_core::ObjectKey;
use mc_core::names::{is_dns_label, is_dns_subdomain, is_label_value};
use serde::de::DeserializeOwned;

use super::pages::{MOST_OBJECTS, Pager};
use super::{CacheError, RawObject, Source};
use crate::connect::in_time;

impl Source {
    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        key: &ObjectKey,
    ) -> Result<Option<T>, CacheError> {
        let request =
            self.served().await?.requests(&key.namespace).get(&key.name, &GetParams::default());
        match in_time(self.client.request(request.map_err(kube::Error::BuildRequest)?)).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    /// Hands every object of the kind in `namespace` to `take`, a page at a time.
    pub(super) async fn each_in(
        &self,
        namespace: &str,
        take: &mut (dyn FnMut(RawObject) -> Result<(), CacheError> + Send),
    ) -> Result<(), CacheError> {
        let requests = self.served().await?.requests(namespace);
        let (mut pager, mut params) = (Pager::new(MOST_OBJECTS), ListParams::default());
        loop {
            let request = |limit| requests.list(&params.clone().limit(limit));
            let page: ObjectList<RawObject> = in_time(pager.fetch(&self.client, request)).await?;
            page.items.into_iter().try_for_each(&mut *take)?;
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    /// Lists the objects whose `label` has `key`'s name as its value, or without a `label`, the
    /// object of that name.
    pub(super) async fn list(
        &self,
        key: &ObjectKey,
        label: Option<&str>,
    ) -> Result<Vec<RawObject>, CacheError> {
        // An illegal name matches no object, and could inject terms into the selector.
        let is_legal = if label.is_some() { is_label_value } else { is_dns_subdomain };
        if !is_legal(&key.name) || !(key.namespace.is_empty() || is_dns_label(&key.namespace)) {
            return Ok(Vec::new());
        }
        let named = label.map(|label| format!("{label}={}", key.name));
        let labels: Vec<_> = self.watch.labels.iter().cloned().chain(named).collect();
        let params = ListParams {
            label_selector: Some(labels.join(",")),
            field_selector: label.is_none().then(|| format!("metadata.name={}", key.name)),
            ..ListParams::default()
        };
        let request = self.served().await?.requests(&key.namespace).list(&params);
        let request = request.map_err(kube::Error::BuildRequest)?;
        Ok(in_time(self.client.request::<ObjectList<RawObject>>(request)).await?.items)
    }
}
