//! Chooses the account whose namespaces are used. Any account may share a namespace of any name
//! with ours, and can then read and change whatever is registered in it.

use aws_sdk_servicediscovery::types::{NamespaceFilter, NamespaceFilterName, NamespaceSummary};

use super::listing::{all_pages, entries};
use super::rates::Call;
use super::{CloudMap, Error};

impl CloudMap {
    /// The namespaces of the account that `--namespace-owner` names, or else of our own.
    pub(super) async fn trusted_namespaces(&self) -> Result<Vec<NamespaceSummary>, Error> {
        let Some(owner) = &self.namespace_owner else { return self.own_namespaces().await };
        // The filter takes no account id, and the account may be our own.
        let mut all = self.summaries(None).await?;
        all.retain(|summary| summary.resource_owner.as_ref() == Some(owner));
        Ok(all)
    }

    /// Fails if a namespace that we created would not belong to `--namespace-owner`.
    pub(super) async fn check_creatable(&self, name: &str) -> Result<(), Error> {
        let Some(owner) = &self.namespace_owner else { return Ok(()) };
        // Only our own namespaces reveal our account id. If we have none and the owner has some,
        // the owner is another account.
        let is_another = match self.own_namespaces().await?.first() {
            Some(own) => own.resource_owner.as_ref() != Some(owner),
            None => !self.trusted_namespaces().await?.is_empty(),
        };
        if is_another {
            return Err(Error::NotShared { owner: owner.clone(), name: name.to_owned() });
        }
        Ok(())
    }

    async fn own_namespaces(&self) -> Result<Vec<NamespaceSummary>, Error> {
        let filter = NamespaceFilter::builder().name(NamespaceFilterName::ResourceOwner);
        let filter = filter.values("SELF").build();
        self.summaries(Some(filter.map_err(|error| Error::Failed(error.to_string()))?)).await
    }

    async fn summaries(
        &self,
        filter: Option<NamespaceFilter>,
    ) -> Result<Vec<NamespaceSummary>, Error> {
        let request = &self.client.list_namespaces().set_filters(filter.map(|filter| vec![filter]));
        all_pages(|token| async move {
            let send = || request.clone().set_next_token(token).send();
            let mut page = self.read(Call::ListNamespaces, send).await?;
            Ok((entries(page.namespaces.take(), &page)?, page.next_token))
        })
        .await
    }
}
