//! Shows a tenant the super cluster's Events about its pods, Services and claims.

use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use mc_runtime::writer::Change;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::conversion::{keys, upward};
use crate::held::Objects;
use crate::json::Json;
use crate::key::Kind;
use crate::run::{Run, Side, Standing};

/// An Event, on either side. There are several for every pod, so the rest is read when needed.
#[derive(Clone, PartialEq)]
pub(crate) struct Occurrence {
    /// The kind, name and uid of what it is about.
    about: Option<(Kind, Box<str>, Box<str>)>,
    count: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Body {
    involved_object: Value,
    count: Option<u64>,
    series: Value,
}

impl Projection for Occurrence {
    type Body = Body;

    fn project(
        _: Meta,
        Body { involved_object: about, count, series }: Body,
    ) -> anyhow::Result<Self> {
        let kinds = [Kind::Pod, Kind::Service, Kind::PersistentVolumeClaim];
        let kind = kinds.into_iter().find(|kind| {
            kind.to_string() == about.text("kind") && !about.text("apiVersion").contains('/')
        });
        Ok(Self {
            about: kind.map(|kind| (kind, about.text("name").into(), about.text("uid").into())),
            count: count.max(series["count"].as_u64()).unwrap_or(0),
        })
    }

    fn refile(&self, index: &mut Vec<ObjectKey>) {
        index.retain(|_| self.about.is_some());
    }

    /// An API server does not limit the length of these.
    fn weight(&self) -> usize {
        self.about.as_ref().map_or(0, |(_, name, uid)| name.len() + uid.len())
    }
}

pub(crate) async fn sync(run: &mut Run<'_>) -> anyhow::Result<()> {
    let (host, tenant, source_key) = (&run.syncer.host, run.tenant, run.copy_key());
    let Some(source) = host.events.get(&source_key)? else { return Ok(()) };
    let (Some((kind, name, uid)), shown) = (&source.about, tenant.events.get(&run.key.object)?)
    else {
        return Ok(());
    };
    // Events come and go by themselves, and are no part of what a takeover changes.
    let is_shown = shown.as_ref().is_some_and(|shown| shown.count >= source.count);
    if is_shown || run.syncer.writer.is_dry_run() || run.standing().await? != Standing::Open {
        return Ok(());
    }
    let (original, copy) = (run.key.object.sibling(&**name), source_key.sibling(&**name));
    let pair = match kind {
        Kind::Pod => tenant.pods.find(&original)?.zip(host.pods.find(&copy)?),
        _ => tenant.of(*kind).find(&original)?.zip(host.of(*kind).find(&copy)?),
    };
    let pair = pair.filter(|(original, copy)| {
        *copy.uid() == **uid && copy.annotation(keys::UID) == original.uid()
    });
    let Some((subject, _)) = pair else { return Ok(()) };
    let Some(whole) = host.events.fetch_as::<Value>(&source_key).await? else { return Ok(()) };
    let event = upward::virtual_event(&tenant.conversion, &whole, &subject);
    let change = match shown {
        // The tenant has an Event of this name about something else.
        None if run.should_look_live() && tenant.events.fetch(&run.key.object).await?.is_some() => {
            return Ok(());
        }
        None => Change::Create(event),
        Some(shown) => {
            let mut patch = json!({});
            ["count", "series", "lastTimestamp", "message"]
                .iter()
                .for_each(|field| patch.follow(&event, field));
            Change::Patch(shown.target.clone(), patch)
        }
    };
    run.write(Side::Tenant, &tenant.events, change).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_counts_against_the_tenants_memory() {
        let involved_object = json!({"kind": "Pod", "name": "n".repeat(9000)});
        let event =
            Occurrence::project(Meta::default(), Body { involved_object, ..Body::default() });
        assert_eq!(event.unwrap().weight(), 9000);
    }
}
