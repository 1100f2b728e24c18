//! The calls about namespaces and services.

use std::time::Instant;

use serde_json::{Value, json};

use super::error::{ApiError, Reply};
use super::operations::Task;
use super::state::{
    ACCOUNT, Namespace, OTHER_ACCOUNT, Service, State, arn, bare_id, epoch_seconds,
};
use super::validate;

impl State {
    pub(super) fn create_namespace(&mut self, input: &Value, kind: &'static str) -> Reply {
        let name = validate::text(input, "Name")?;
        validate::namespace_name(name)?;
        if kind == "DNS_PRIVATE" {
            validate::text(input, "Vpc")?;
        }
        let same =
            |other: &Namespace| other.name == name && other.kind == kind && other.owner == ACCOUNT;
        if let Some(existing) = self.namespaces.values().find(|other| same(other)) {
            let refusal = ApiError::new("NamespaceAlreadyExists", name);
            return Err(refusal.with("NamespaceId", existing.id.as_str()));
        }
        self.operations
            .refuse_duplicate(|task| matches!(task, Task::CreateNamespace(other) if same(other)))?;
        let coming =
            self.operations.tasks().filter(|(_, task)| matches!(task, Task::CreateNamespace(_)));
        let own = self.namespaces.values().filter(|namespace| namespace.owner == ACCOUNT);
        if own.count() + coming.count() >= self.settings.namespace_quota {
            return Err(ApiError::new(
                "ResourceLimitExceeded",
                "the quota of namespaces is reached",
            ));
        }
        let description = input["Description"].clone();
        let namespace = Namespace { description, ..self.new_namespace(name, kind, ACCOUNT) };
        Ok(self.submit(Task::CreateNamespace(namespace), ACCOUNT))
    }

    pub(super) fn share_namespace(&mut self, name: &str) {
        let namespace = self.new_namespace(name, "HTTP", OTHER_ACCOUNT);
        self.namespaces.insert(namespace.id.clone(), namespace);
    }

    pub(super) fn get_namespace(&self, input: &Value) -> Reply {
        Ok(json!({"Namespace": self.namespace(validate::text(input, "Id")?)?.describe()}))
    }

    pub(super) fn list_namespaces(&self, input: &Value) -> Reply {
        let listed =
            self.namespaces.iter().filter(|(_, found)| found.listed_from <= Instant::now());
        let (mut page, token) =
            self.page(input, listed.map(|(id, found)| (id.clone(), found.describe())))?;
        for (name, value) in filters(input) {
            let pointer = match name {
                "RESOURCE_OWNER" => {
                    let wants_own = wants_own(value)?;
                    page.retain(|namespace| (namespace["ResourceOwner"] == ACCOUNT) == wants_own);
                    continue;
                }
                "TYPE" => "/Type",
                "NAME" => "/Name",
                "HTTP_NAME" => "/Properties/HttpProperties/HttpName",
                other => {
                    return Err(ApiError::invalid(format!("the filter {other} is not emulated")));
                }
            };
            page.retain(|namespace| namespace.pointer(pointer).is_some_and(|field| field == value));
        }
        Ok(json!({"Namespaces": page, "NextToken": token}))
    }

    pub(super) fn delete_namespace(&mut self, input: &Value) -> Reply {
        let Namespace { id, owner, .. } = self.namespace(validate::text(input, "Id")?)?;
        if *owner != ACCOUNT {
            return Err(ApiError::new(
                "AccessDeniedException",
                "only its owner deletes a namespace",
            ));
        }
        if self.services.values().any(|service| service.namespace_id == *id) {
            return Err(ApiError::new("ResourceInUse", "the namespace has services"));
        }
        self.operations
            .refuse_duplicate(|task| matches!(task, Task::DeleteNamespace(other) if other == id))?;
        Ok(self.submit(Task::DeleteNamespace(id.clone()), owner))
    }

    pub(super) fn create_service(&mut self, input: &Value) -> Reply {
        let (name, id) = (validate::text(input, "Name")?, self.new_id("srv"));
        validate::service_name(name)?;
        let namespace = self.namespace(validate::text(input, "NamespaceId")?)?;
        let same = |other: &&Service| other.namespace_id == namespace.id && other.name == name;
        if let Some(Service { description, .. }) = self.services.values().find(same) {
            let refusal = ApiError::new("ServiceAlreadyExists", name)
                .with("ServiceId", description["Id"].clone());
            return Err(refusal.with("ServiceArn", description["Arn"].clone()));
        }
        let has_dns = !input["DnsConfig"].is_null();
        if has_dns != (namespace.kind != "HTTP" && input["Type"] != "HTTP") {
            let rule =
                "a service has DnsConfig exactly if its namespace has DNS and its Type is not HTTP";
            return Err(ApiError::invalid(rule));
        }
        let description = json!({
            "Id": id,
            "Arn": arn(namespace.owner, "service", &id),
            "ResourceOwner": namespace.owner,
            "CreatedByAccount": ACCOUNT,
            "Name": name,
            "NamespaceId": namespace.id,
            "Description": input["Description"],
            "Type": if has_dns { "DNS_HTTP" } else { "HTTP" },
            "DnsConfig": input["DnsConfig"],
            "CreateDate": epoch_seconds(),
        });
        let reply = json!({"Service": description});
        let (instances, listed, discovered) = Default::default();
        let (name, namespace_id) = (name.to_owned(), namespace.id.clone());
        let listed_from = Instant::now() + self.settings.list_lag;
        let service =
            Service { name, namespace_id, description, listed_from, instances, listed, discovered };
        self.services.insert(id, service);
        Ok(reply)
    }

    pub(super) fn list_services(&self, input: &Value) -> Reply {
        let listed = self.services.iter().filter(|(_, found)| found.listed_from <= Instant::now());
        let (mut page, token) = self.page(input, listed.map(|(id, found)| (id.clone(), found)))?;
        for (name, value) in filters(input) {
            if name == "RESOURCE_OWNER" {
                let wants_own = wants_own(value)?;
                page.retain(|found| (found.description["ResourceOwner"] == ACCOUNT) == wants_own);
                continue;
            }
            if name != "NAMESPACE_ID" {
                return Err(ApiError::invalid(format!("the filter {name} is not emulated")));
            }
            let id = self.namespace(value).ok().map(|namespace| &namespace.id);
            page.retain(|service| Some(&service.namespace_id) == id);
        }
        let summary = |service: &&Service| {
            let mut summary = service.description.clone();
            if !self.settings.no_instance_counts {
                summary["InstanceCount"] = service.instances.len().into();
            }
            summary
        };
        let page = Vec::from_iter(page.iter().map(summary));
        Ok(json!({"Services": page, "NextToken": token}))
    }

    pub(super) fn delete_service(&mut self, input: &Value) -> Reply {
        let id = bare_id(validate::text(input, "Id")?);
        let is_about =
            |task: &Task| matches!(task, Task::SetInstance { service_id, .. } if service_id == id);
        let busy = self.operations.tasks().any(|(_, task)| is_about(task));
        if !self.service(input, "Id")?.instances.is_empty() || busy {
            return Err(ApiError::new("ResourceInUse", "the service has instances"));
        }
        self.services.remove(id);
        Ok(json!({}))
    }

    /// The ARN of the service `namespace/name`, which is made at once if it is missing.
    pub(super) fn ensure_service(&mut self, key: &str) -> Reply<Value> {
        if let Some(existing) = self.named(key) {
            return Ok(existing.description["Arn"].clone());
        }
        let (namespace, name) = key.split_once('/').ok_or_else(|| ApiError::invalid(key))?;
        let find = |state: &Self| {
            state.namespaces.values().find(|found| found.name == namespace).map(Namespace::describe)
        };
        if find(self).is_none() {
            self.call_at_once("CreateHttpNamespace", &json!({"Name": namespace}))?;
        }
        let input = json!({"NamespaceId": find(self).unwrap_or_default()["Arn"], "Name": name, "Type": "HTTP"});
        Ok(self.call_at_once("CreateService", &input)?["Service"]["Arn"].take())
    }

    fn new_namespace(&mut self, name: &str, kind: &'static str, owner: &'static str) -> Namespace {
        let (id, name) = (self.new_id("ns"), name.to_owned());
        let reused = !self.used_names.insert((owner, name.clone()));
        let http_name =
            if reused { format!("{name}-{:08x}", fastrand::u32(..)) } else { name.clone() };
        Namespace {
            id,
            name,
            http_name,
            kind,
            owner,
            description: Value::Null,
            created: epoch_seconds(),
            listed_from: Instant::now(),
        }
    }
}

impl Namespace {
    fn describe(&self) -> Value {
        json!({
            "Id": self.id,
            "Arn": arn(self.owner, "namespace", &self.id),
            "ResourceOwner": self.owner,
            "Name": self.name,
            "Description": self.description,
            "Type": self.kind,
            "Properties": {"HttpProperties": {"HttpName": self.http_name}},
            "CreateDate": self.created,
        })
    }
}

/// Whether a `RESOURCE_OWNER` filter asks for the caller's own.
fn wants_own(value: &str) -> Reply<bool> {
    match value {
        "SELF" => Ok(true),
        "OTHER_ACCOUNTS" => Ok(false),
        _ => Err(ApiError::invalid("RESOURCE_OWNER is SELF or OTHER_ACCOUNTS")),
    }
}

/// Each filter's name and value.
fn filters(input: &Value) -> impl Iterator<Item = (&str, &str)> {
    let filters = input["Filters"].as_array().into_iter().flatten();
    filters.filter_map(|filter| filter["Name"].as_str().zip(filter["Values"][0].as_str()))
}
