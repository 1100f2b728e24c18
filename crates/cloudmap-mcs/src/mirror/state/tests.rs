use std::time::Duration;

use super::*;
use crate::fixtures::*;

fn with_namespaces(names: &[&str]) -> State {
    let namespaces = names.iter().map(|&name| (name.to_owned(), Arc::default())).collect();
    State { namespaces: Some(Arc::new(namespaces)), ..State::default() }
}

fn list(state: &mut State, names: &[&str]) {
    state.set_listed(
        "demo",
        names.iter().map(|&name| (name.to_owned(), "srv-1".to_owned())).collect(),
    );
}

/// Reads a record for each of `clusters`, and returns the services to read because of that.
fn read_records(state: &mut State, clusters: &[&str]) -> Vec<ObjectKey> {
    let records = Packed::new(clusters.iter().map(|id| record_instance(record(id, &[]))).collect());
    let by_service = Some(("web".to_owned(), records)).filter(|_| !clusters.is_empty());
    let (source, read_at) = (Arc::default(), Instant::now());
    let by_service = by_service.into_iter().collect();
    state
        .set_records(
            "demo",
            Records { source, service_id: None, revision: None, read_at, by_service },
        )
        .0
}

/// Reads these endpoints, and returns whether that was news.
fn read_pods(state: &mut State, addresses: &[&str]) -> bool {
    let pods = addresses.iter().map(|address| endpoint_instance(endpoint("east", address)));
    let last = state.endpoints.get(&key()).map_or_else(Instant::now, |read| read.changed_at);
    let now = last + Duration::from_secs(1);
    let source = (Arc::default(), state.listed_id(&key()));
    state.set_endpoints(&key(), source, Packed::new(pods.collect()), now) == now
}

fn count(state: &State) -> Option<usize> {
    state.instances(&key()).map(|instances| instances.len())
}

#[test]
fn a_service_is_unknown_until_its_records_and_then_its_endpoints_are_read() {
    assert_eq!(count(&State::default()), None);
    let mut state = with_namespaces(&["demo"]);
    assert_eq!(count(&state), None);
    list(&mut state, &["web", RECORDS_SERVICE]);
    assert_eq!((count(&state), state.source_of(&key())), (None, None));
    assert_eq!(read_records(&mut state, &[]), [key()]);
    assert_eq!(count(&state), None);
    read_pods(&mut state, &["10.0.0.1"]);
    assert_eq!(count(&state), Some(1));
}

#[test]
fn a_service_that_the_lists_lack_is_known_to_be_empty() {
    assert_eq!(count(&with_namespaces(&[])), Some(0));
    let mut state = with_namespaces(&["demo"]);
    list(&mut state, &["other"]);
    assert_eq!(count(&state), Some(0));
}

#[test]
fn a_service_that_discovery_has_found_is_read_before_the_next_list() {
    let mut state = with_namespaces(&["demo"]);
    list(&mut state, &["other"]);
    assert!(state.source_of(&key()).is_none());
    state.note_found(&key());
    assert!(state.source_of(&key()).is_some());
    read_pods(&mut state, &["10.0.0.1"]);
    assert_eq!(count(&state), Some(1));
    read_pods(&mut state, &[]);
    assert!(state.source_of(&key()).is_none());
}

#[test]
fn a_record_has_a_service_read_before_any_list_shows_it() {
    let mut state = with_namespaces(&["demo"]);
    assert!(state.source_of(&key().sibling(RECORDS_SERVICE)).is_some());
    assert_eq!(read_records(&mut state, &["east"]), [key()]);
    assert!(count(&state).is_none() && state.source_of(&key()).is_some());
    read_pods(&mut state, &[]);
    assert_eq!(count(&state), Some(1));
}

#[test]
fn instances_outlast_a_list_that_misses_them_until_a_read_agrees() {
    let mut state = with_namespaces(&["demo"]);
    list(&mut state, &["web"]);
    read_pods(&mut state, &["10.0.0.1"]);
    assert!(!state.may_be_gone(&key()));
    list(&mut state, &[]);
    assert_eq!(count(&state), Some(1));
    assert!(state.source_of(&key()).is_some() && state.may_be_gone(&key()));

    assert!(read_pods(&mut state, &[]));
    assert_eq!((count(&state), state.source_of(&key())), (Some(0), None));
}

#[test]
fn a_read_is_news_only_if_it_or_its_records_changed() {
    let mut state = with_namespaces(&["demo"]);
    list(&mut state, &["web", RECORDS_SERVICE]);
    read_records(&mut state, &["east"]);
    assert!(read_pods(&mut state, &["10.0.0.1"]));
    assert_eq!(read_records(&mut state, &["east"]), []);
    assert!(!read_pods(&mut state, &["10.0.0.1"]));
    assert_eq!(read_records(&mut state, &["east", "west"]), [key()]);
    assert!(read_pods(&mut state, &["10.0.0.1"]));
}

#[test]
fn a_namespace_that_comes_back_with_the_same_services_is_read_again() {
    let mut state = with_namespaces(&["demo"]);
    let (present, names) = (
        state.namespaces.clone().unwrap(),
        BTreeMap::from([("web".to_owned(), "srv-1".to_owned())]),
    );
    assert_eq!(state.set_listed("demo", names.clone()), Some(vec![key()]));
    assert_eq!(
        (state.set_namespaces(&present), state.set_listed("demo", names.clone())),
        (None, None)
    );

    assert_eq!(state.set_namespaces(&Arc::default()), Some(vec![]));
    assert_eq!(state.set_namespaces(&present), Some(vec!["demo".to_owned()]));
    assert_eq!(state.set_listed("demo", names), Some(vec![key()]));
}

#[test]
fn a_service_that_is_made_anew_is_read_again_and_until_then_keeps_its_old_id() {
    let mut state = with_namespaces(&["demo"]);
    list(&mut state, &["web"]);
    read_pods(&mut state, &["10.0.0.1"]);
    let anew = BTreeMap::from([("web".to_owned(), "srv-2".to_owned())]);
    assert_eq!(state.set_listed("demo", anew), Some(vec![key()]));
    assert_eq!(state.read_id(&key()).as_deref(), Some("srv-1"));
    assert!(read_pods(&mut state, &["10.0.0.1"]));
    assert_eq!(state.read_id(&key()).as_deref(), Some("srv-2"));
}
