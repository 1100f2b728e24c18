use super::watcher::Event;
use serde::Deserialize;
use serde_json::{Value, json};

use super::*;

/// An object's `size`, indexed by its `team` label.
#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Thing {
    size: u32,
}

impl Projection for Thing {
    type Body = Self;
    type Index = ObjectKey;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        meta.named_by("team")
    }

    fn project(_: Meta, body: Self) -> anyhow::Result<Self> {
        Ok(body)
    }
}

/// `id` is `team/name`, and may go on with `/uid`.
fn object(id: &str, version: u64, size: impl Into<Value>) -> RawObject {
    let parts: Vec<_> = id.split('/').collect();
    let metadata = json!({
        "namespace": "ns", "name": parts[1], "uid": parts.last(),
        "resourceVersion": version.to_string(), "labels": {"team": parts[0]},
    });
    serde_json::from_str(&json!({"metadata": metadata, "size": size.into()}).to_string()).unwrap()
}

fn key(name: &str) -> ObjectKey {
    ObjectKey::new("ns", name)
}

fn list(store: &mut Store<Thing>, objects: Vec<RawObject>) -> Vec<ObjectKey> {
    let events = objects.into_iter().map(Event::InitApply);
    let events = [Event::Init].into_iter().chain(events).chain([Event::InitDone]);
    events.flat_map(|event| store.on_event(event)).collect()
}

fn listed(objects: Vec<RawObject>) -> Store<Thing> {
    let mut store = Store::new("Thing", false);
    list(&mut store, objects);
    store
}

fn sizes(store: &Store<Thing>, team: &str) -> Result<Vec<u32>, CacheError> {
    Ok(store.indexed_by(&key(team))?.iter().map(|object| object.size).collect())
}

#[test]
fn the_body_is_all_but_the_metadata_wherever_that_stands() {
    #[derive(Clone, PartialEq)]
    struct Whole(Value);
    impl Projection for Whole {
        type Body = Value;
        type Index = ObjectKey;

        fn project(_: Meta, body: Value) -> anyhow::Result<Self> {
            Ok(Self(body))
        }
    }
    let body = |text| serde_json::from_str::<RawObject>(text).unwrap().project::<Whole>().unwrap();
    assert_eq!(body(r#"{"metadata": {"name": "a"}}"#).0, json!({}));
    let object = body(r#"{"a\"b": [1, {"metadata": 2}], "metadata": {"name": "a"} , "z": "}"}"#);
    assert_eq!(object.target.key.name, "a");
    assert_eq!(object.0, json!({"a\"b": [1, {"metadata": 2}], "z": "}"}));
    assert!(serde_json::from_str::<RawObject>(r#"{"size": 1}"#).is_err());
}

#[test]
fn nothing_is_known_before_the_first_list_ends() {
    let mut store = Store::new("Thing", false);
    store.on_event(Event::Init);
    store.on_event(Event::InitApply(object("red/a", 1, 1)));
    assert_eq!(sizes(&store, "red"), Err(CacheError::NotSynced));
    store.on_event(Event::InitDone);
    assert_eq!((sizes(&store, "red"), sizes(&store, "blue")), (Ok(vec![1]), Ok(vec![])));
}

#[test]
fn only_a_changed_projection_wakes_but_the_version_always_moves() {
    let mut store = listed(vec![object("red/a", 1, 1)]);
    assert_eq!(store.on_event(Event::Apply(object("red/a", 2, 1))), []);
    assert_eq!(store.indexed_by(&key("red")).unwrap()[0].target.resource_version, "2");
    assert_eq!(store.on_event(Event::Apply(object("red/a", 3, 2))), [key("red")]);
    assert_eq!(store.on_event(Event::Apply(object("red/a/again", 4, 2))), [key("red")]);
}

#[test]
fn an_object_that_moves_wakes_both_keys() {
    let mut store = listed(vec![object("red/a", 1, 1)]);
    assert_eq!(store.on_event(Event::Apply(object("blue/a", 2, 1))), [key("red"), key("blue")]);
    assert_eq!(Vec::from_iter(store.keys()), [&key("blue")]);
}

#[test]
fn a_relist_reveals_missed_deletions_and_wakes_nothing_else() {
    let mut store = listed(vec![object("red/a", 1, 1), object("blue/b", 2, 2)]);
    assert_eq!(list(&mut store, vec![object("red/a", 1, 1)]), [key("blue")]);
    assert_eq!(sizes(&store, "blue"), Ok(vec![]));
}

#[test]
fn a_relist_that_breaks_off_deletes_nothing() {
    let mut store = listed(vec![object("red/a", 1, 1)]);
    store.on_event(Event::Init);
    store.on_event(Event::Init);
    assert_eq!(sizes(&store, "red"), Ok(vec![1]));
}

#[test]
fn a_relist_is_believed_even_if_versions_went_back() {
    let mut store = listed(vec![object("red/a", 90, 2)]);
    list(&mut store, vec![object("red/a", 5, 1)]);
    assert_eq!(sizes(&store, "red"), Ok(vec![1]));
}

#[test]
fn an_undecodable_object_fails_its_own_key_alone() {
    let mut store = listed(vec![object("red/a", 1, "large"), object("blue/b", 2, 2)]);
    let error = sizes(&store, "red").unwrap_err().to_string();
    assert!(error.starts_with("cannot read Thing ns/a: invalid type"), "{error}");
    assert_eq!(sizes(&store, "blue"), Ok(vec![2]));
    assert_eq!(store.on_event(Event::Apply(object("red/a", 3, 1))), [key("red")]);
}

#[test]
fn an_undecodable_secret_is_not_quoted() {
    let mut store = Store::new("Secret", false);
    list(&mut store, vec![object("red/a", 1, "hunter2")]);
    assert!(!sizes(&store, "red").unwrap_err().to_string().contains("hunter2"));
}

#[test]
fn our_write_shows_until_the_watch_catches_up() {
    let mut store = listed(vec![object("red/a", 1, 1)]);
    store.on_written(store.epoch(), object("red/a", 5, 5));
    assert_eq!(store.on_event(Event::Apply(object("red/a", 3, 3))), []);
    assert_eq!(sizes(&store, "red"), Ok(vec![5]));
    assert_eq!(store.on_event(Event::Apply(object("red/a", 5, 5))), []);
    assert_eq!(store.on_event(Event::Apply(object("red/a", 6, 6))), [key("red")]);
}

#[test]
fn a_reply_is_matched_only_by_its_own_version_and_uid() {
    let store = listed(vec![object("red/a", 5, 1)]);
    let size = |id, version| Some(store.version(&object(id, version, 0).meta.target())?.size);
    assert_eq!(size("red/a", 5), Some(1));
    assert_eq!([size("red/a", 4), size("red/a", 6), size("red/a/again", 5)], [None; 3]);
}

#[test]
fn a_late_reply_does_not_bring_back_what_was_deleted() {
    let mut store = listed(vec![]);
    let sent_in = store.epoch();
    store.on_event(Event::Apply(object("red/a", 5, 1)));
    store.on_event(Event::Delete(object("red/a", 6, 1)));
    store.on_written(sent_in, object("red/a", 5, 1));
    assert_eq!(sizes(&store, "red"), Ok(vec![]));

    list(&mut store, vec![]);
    store.on_written(sent_in, object("red/a", 5, 1));
    assert_eq!(sizes(&store, "red"), Ok(vec![]));
}

#[test]
fn our_delete_shows_at_once_and_spares_a_successor() {
    let mut store = listed(vec![object("red/a", 1, 1)]);
    store.on_deleted(&store.indexed_by(&key("red")).unwrap()[0].target);
    store.on_event(Event::Apply(object("red/a", 2, 2)));
    assert_eq!(sizes(&store, "red"), Ok(vec![]));

    store.on_written(store.epoch(), object("red/a/again", 4, 4));
    store.on_event(Event::Delete(object("red/a", 3, 2)));
    assert_eq!(sizes(&store, "red"), Ok(vec![4]));
}

#[test]
fn a_delete_during_the_list_of_a_restored_server_hides_no_successor() {
    let mut store = listed(vec![object("red/a", 900, 1)]);
    store.on_event(Event::Init);
    store.on_deleted(&store.indexed_by(&key("red")).unwrap()[0].target);
    store.on_event(Event::InitDone);
    store.on_event(Event::Apply(object("red/a/again", 5, 2)));
    assert_eq!(sizes(&store, "red"), Ok(vec![2]));
}

#[test]
fn on_demand_only_tracked_keys_take_memory() {
    let mut store = Store::new("Thing", true);
    store.track(&key("red"));
    list(&mut store, vec![object("red/a", 1, 1), object("blue/b", 2, 2)]);
    assert_eq!(store.on_event(Event::Apply(object("blue/c", 3, 3))), []);
    assert_eq!((store.size(), sizes(&store, "red")), (1, Ok(vec![1])));
    assert_eq!(sizes(&store, "blue"), Err(CacheError::NotSynced));
    store.untrack(&key("red"));
    assert_eq!(store.size(), 0);
}

#[test]
fn a_key_tracked_late_is_unknown_until_loaded_and_the_watch_outranks_the_load() {
    let mut store = Store::new("Thing", true);
    list(&mut store, vec![object("red/a", 1, 1), object("red/b", 2, 2)]);
    store.track(&key("red"));
    assert_eq!(sizes(&store, "red"), Err(CacheError::NotSynced));

    assert!(store.begin_load(&key("red")));
    store.on_event(Event::Delete(object("red/b", 3, 2)));
    store.end_load(&key("red"), Some(vec![object("red/a", 1, 1), object("red/b", 2, 2)]));
    assert_eq!(sizes(&store, "red"), Ok(vec![1]));
}

#[test]
fn a_key_tracked_during_a_list_is_not_completed_by_it() {
    let mut store = Store::<Thing>::new("Thing", true);
    store.on_event(Event::Init);
    store.on_event(Event::InitApply(object("red/a", 1, 1)));
    store.track(&key("red"));
    assert!(!store.begin_load(&key("red")));
    store.on_event(Event::InitDone);
    assert_eq!(sizes(&store, "red"), Err(CacheError::NotSynced));
}

#[tokio::test]
async fn a_live_list_takes_in_every_page() {
    let serve = |request: axum::http::Request<kube::client::Body>| async move {
        let is_first = !request.uri().to_string().contains("continue=");
        let (size, next) = if is_first { (1, "more") } else { (2, "") };
        let page =
            json!({"metadata": {"continue": next}, "items": [{"metadata": {}, "size": size}]});
        let body = kube::client::Body::from(page.to_string().into_bytes());
        Ok::<_, std::convert::Infallible>(axum::http::Response::new(body))
    };
    let watch = Watch::of(crate::Kind::built_in::<k8s_openapi::api::core::v1::Pod>());
    let cache = Cache::<Thing>::new(Client::new(tower::service_fn(serve), ""), watch);
    let things = cache.fetch_in("ns").await.unwrap();
    assert_eq!(Vec::from_iter(things.iter().map(|thing| thing.size)), [1, 2]);
}

#[test]
fn a_version_is_trusted_only_in_the_list_that_follows_an_expired_watch() {
    let relisted = |before: Vec<Event>, id, version| {
        let mut store = listed(vec![object("a/x", 5, 1)]);
        before.into_iter().for_each(|event| _ = store.on_event(event));
        list(&mut store, vec![object(id, version, 2)]);
        sizes(&store, "a").unwrap()
    };
    assert_eq!(relisted(vec![Event::Expired], "a/x", 5), [1]);
    assert_eq!(relisted(vec![Event::Expired], "a/x", 6), [2]);
    assert_eq!(relisted(vec![Event::Expired], "a/x/new", 5), [2]);
    assert_eq!(relisted(vec![Event::Expired, Event::Init], "a/x", 5), [2]);
    assert_eq!(relisted(Vec::new(), "a/x", 5), [2]);
}
