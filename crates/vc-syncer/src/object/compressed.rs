//! JSON, compressed. Two cached copies of every pod are most of the syncer's memory.

use anyhow::Context;
use lz4_flex::block::{compress_with_dict, decompress_with_dict};
use memchr::memchr_iter;
use serde_json::Value;

/// The compression dictionary: text that most cached pods share, in their field order. One pod is
/// too short to repeat itself much. Nothing compressed is persisted, so the text may change freely.
const COMMON: &str = concat!(
    r#"{"metadata":{"generateName":"","generation":1,"labels":{"app.kubernetes.io/name":"","#,
    r#""pod-template-hash":"","tenancy.x-k8s.io/cluster":"","tenancy.x-k8s.io/vcname":"","#,
    r#""tenancy.x-k8s.io/vcnamespace":"default"},"annotations":{"tenancy.x-k8s.io/uid":"","#,
    r#""tenancy.x-k8s.io/v1.resources":""},"ownerReferences":[{"apiVersion":"apps/v1","#,
    r#""blockOwnerDeletion":true,"controller":true,"kind":"ReplicaSet","name":"","uid":""}]},"#,
    r#""spec":{"nodeName":"","containers":[{"name":"","image":"","resources":{"limits":{"#,
    r#""memory":"Mi"},"requests":{"cpu":"00m","memory":"Mi"}}}],"tolerations":[{"#,
    r#""key":"node.kubernetes.io/not-ready","operator":"Exists","effect":"NoExecute","#,
    r#""tolerationSeconds":300},{"key":"node.kubernetes.io/unreachable"}],"#,
    r#""terminationGracePeriodSeconds":30},"status":{"observedGeneration":1,"phase":"Running","#,
    r#""conditions":[{"type":"PodReadyToStartContainers","observedGeneration":1,"status":"True","#,
    r#""lastProbeTime":null,"lastTransitionTime":"20Z"},{"type":"Initialized"},{"type":"Ready"},"#,
    r#"{"type":"ContainersReady"},{"type":"PodScheduled"}],"hostIP":"","hostIPs":[{"ip":""}],"#,
    r#""podIP":"10.","podIPs":[{"ip":"10."}],"startTime":"20Z","containerStatuses":[{"name":"","#,
    r#""state":{"running":{"startedAt":"20Z"}},"lastState":{},"ready":true,"restartCount":0,"#,
    r#""image":"","imageID":"@sha256:","containerID":"containerd://","started":true,"#,
    r#""allocatedResources":{"cpu":""},"volumeMounts":[{"name":"kube-api-access-","#,
    r#""mountPath":"/var/run/secrets/kubernetes.io/serviceaccount","readOnly":true,"#,
    r#""recursiveReadOnly":"Disabled"}],"user":{"linux":{"uid":0,"gid":0,"#,
    r#""supplementalGroups":[0]}}}],"qosClass":"Burstable"}}"#,
);

/// serde_json's limit on nesting.
const TOO_DEEP: usize = 128;

/// Compressed JSON. Equal texts compress to equal bytes, so values compare without parsing.
#[derive(Clone, PartialEq)]
pub(crate) struct Compressed {
    bytes: Box<[u8]>,
    text_len: usize,
}

impl Compressed {
    /// Rejects JSON that [`Compressed::parse`] could not read. It would look like an object with no
    /// labels and no owner annotations, and its counterpart would be deleted.
    pub(crate) fn new(json: &[u8]) -> anyhow::Result<Self> {
        // Few objects have enough brackets to need a trial parse.
        if b"{[".iter().map(|bracket| memchr_iter(*bracket, json).count()).sum::<usize>()
            >= TOO_DEEP
        {
            serde_json::from_slice::<Value>(json)
                .with_context(|| format!("it is nested {TOO_DEEP} levels deep or more"))?;
        }
        Ok(Self { bytes: compress_with_dict(json, COMMON.as_bytes()).into(), text_len: json.len() })
    }

    /// How long the text was.
    pub(crate) fn text_len(&self) -> usize {
        self.text_len
    }

    pub(crate) fn parse(&self) -> Value {
        let text = decompress_with_dict(&self.bytes, self.text_len, COMMON.as_bytes());
        serde_json::from_slice(&text.unwrap_or_default()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #[test]
        fn any_text_comes_back_whole(text in ".*", from in 0..COMMON.len(), times in 0..80_usize) {
            let object = json!({"text": text.repeat(times), "common": COMMON[from..].repeat(times)});
            prop_assert_eq!(Compressed::new(object.to_string().as_bytes()).unwrap().parse(), object);
        }

        #[test]
        fn any_number_does_too(number in proptest::num::f64::NORMAL) {
            prop_assert_eq!(Compressed::new(json!(number).to_string().as_bytes()).unwrap().parse(), json!(number));
        }
    }

    #[test]
    fn what_is_too_deep_to_come_back_is_refused() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(Compressed::new(nested(TOO_DEEP - 1).as_bytes()).unwrap().parse().is_array());
        assert!(Compressed::new(nested(TOO_DEEP).as_bytes()).is_err());
        assert!(Compressed::new(json!(vec![[0]; 500]).to_string().as_bytes()).is_ok());
    }
}
