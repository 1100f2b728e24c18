use super::*;

/// `hosts` are `namespace/host=secret`, and a secret that begins with `w` has `*.test`.
fn step(current: &[Listener], hosts: &[&str], unknown: &[&str]) -> Plan {
    let wanted = hosts.iter().map(|text| {
        let [namespace, host, secret] = Vec::from_iter(text.split(['/', '=']))[..] else {
            panic!()
        };
        let wildcard = secret.starts_with('w').then(|| "*.test".to_owned());
        let tls =
            TlsHost { host: format!("{host}.test"), secret: ObjectKey::new("s", secret), wildcard };
        (ObjectKey::new(namespace, host), Wanted { uid: host.to_owned(), hosts: vec![tls] })
    });
    let (wanted, keeps) =
        (wanted.collect(), |_: &Listener, namespace: &str| unknown.contains(&namespace));
    let made = plan(current, &wanted, keeps, 443);
    let stored = Vec::from_iter(made.listeners.iter().map(|it| Listener::read(&it.manifest(), "")));
    assert_eq!(plan(&stored, &wanted, keeps, 443).listeners, stored, "it has converged");
    assert_eq!(BTreeSet::from_iter(stored.iter().map(|it| &it.name)).len(), stored.len());
    made
}

fn brief(plan: &Plan) -> String {
    let brief = |it: &Listener| {
        let namespaces = Vec::from_iter(it.namespaces.iter().cloned()).join("+");
        format!("{}={} {namespaces}", it.hostname, it.secret.as_ref().unwrap().name)
    };
    Vec::from_iter(plan.listeners.iter().map(brief)).join(", ")
}

#[test]
fn a_wildcard_is_shared_and_a_listener_goes_with_its_last_user() {
    let first = step(&[], &["x/a=own", "x/b=wild", "y/c=wild"], &[]);
    assert_eq!(brief(&first), "a.test=own x, *.test=wild x+y");
    assert_eq!(first.listeners[0].name, "kni-a");
    assert_eq!(brief(&step(&first.listeners, &["y/c=wild"], &[])), "*.test=wild y");
    assert_eq!(brief(&step(&first.listeners, &[], &["x"])), "a.test=own x, *.test=wild x");
    assert_eq!(brief(&step(&first.listeners, &[], &[])), "");
}

#[test]
fn a_certificate_changes_in_place_unless_another_ingress_needs_it() {
    let first = step(&[], &["x/a=own", "x/b=wild", "x/c=wild"], &[]);
    let second = step(&first.listeners, &["x/a=new", "x/b=wnew", "x/c=wild"], &[]);
    assert_eq!(brief(&second), "*.test=wild x, a.test=new x, b.test=wnew x");
    assert_eq!(second.listeners[1].name, first.listeners[0].name);

    let to_wildcard = step(&first.listeners, &["x/a=wild", "x/b=wild"], &[]);
    assert_eq!(brief(&to_wildcard), "*.test=wild x, a.test=wild x");
    let for_any =
        Listener { name: "any".to_owned(), hostname: String::new(), ..first.listeners[0].clone() };
    assert_eq!(brief(&step(&[for_any], &["y/b=wild"], &[])), "=own x, b.test=wild y");

    let theirs = [Listener { name: "theirs".to_owned(), ..first.listeners[0].clone() }];
    let refused = step(&theirs, &["y/a=new"], &[]);
    let refusal = Refusal::Taken { host: "a.test".to_owned(), listener: "theirs".to_owned() };
    assert_eq!(
        (refused.listeners, Vec::from_iter(refused.refusals.into_values())),
        (theirs.into(), vec![refusal])
    );
}

#[test]
fn a_full_gateway_refuses_the_newcomer_unless_a_wildcard_makes_room() {
    let hosts = Vec::from_iter((0..MOST).map(|number| format!("x/h{number}=own")));
    let mut hosts = Vec::from_iter(hosts.iter().map(String::as_str));
    let mut full = step(&[], &hosts, &[]).listeners;
    hosts.push("a/first=own");
    let refused = step(&full, &hosts, &[]);
    assert_eq!(refused.listeners, full);
    assert_eq!(refused.refusals, [(ObjectKey::new("a", "first"), Refusal::Full)].into());

    // net-gateway-api makes a listener for each host, whatever the certificate.
    full.iter_mut().for_each(|listener| listener.secret = Some(ObjectKey::new("s", "wild")));
    assert_eq!(step(&full, &[], &["x"]).listeners, full);
    let widened = step(&full, &["y/new=wild"], &["x"]);
    assert!(brief(&widened).starts_with("*.test=wild x+y, h1.test=wild x, "));
    let names = |all: &[Listener]| Vec::from_iter(all.iter().map(|it| it.name.clone()));
    assert_eq!(names(&widened.listeners), names(&full), "redirected routes name them");
}

#[test]
fn a_listener_of_the_owner_is_used_if_it_has_the_certificate_and_takes_the_namespace() {
    let ours = step(&[], &["x/a=wild"], &[]).listeners.remove(0);
    let theirs = |hostname: &str, only_from: Option<&str>| Listener {
        name: "theirs".to_owned(),
        hostname: hostname.to_owned(),
        only_from: only_from.map(str::to_owned),
        ..ours.clone()
    };
    let wanted = TlsHost {
        host: "a.test".into(),
        secret: ObjectKey::new("s", "wild"),
        wildcard: Some("*.test".into()),
    };
    let wanted =
        [(ObjectKey::new("x", "a"), Wanted { uid: "a".into(), hosts: vec![wanted] })].into();
    for (theirs, listeners, refusals) in [
        (theirs("", None), 1, 0),
        (theirs("*.test", Some("x")), 1, 0),
        (theirs("*.test", Some("edge")), 2, 0),
        (theirs("a.test", Some("edge")), 1, 1),
    ] {
        let made = plan(std::slice::from_ref(&theirs), &wanted, |_, _| false, 443);
        assert_eq!(
            (made.listeners.len(), made.refusals.len()),
            (listeners, refusals),
            "{theirs:?}"
        );
    }
}

#[test]
fn more_hosts_than_listeners_move_to_a_new_wildcard_certificate_and_keep_https() {
    let hosts = |moved| {
        let secret = |number| if number < moved { "wnew" } else { "wild" };
        Vec::from_iter((0..70).map(|number| format!("n{number}/h{number}={}", secret(number))))
    };
    let mut gateway = Gateway::default();
    for moved in 0..=70 {
        let hosts = hosts(moved);
        let made = step(&gateway.listeners, &Vec::from_iter(hosts.iter().map(String::as_str)), &[]);
        gateway.listeners = made.listeners;
        for number in 0..70 {
            let listener = gateway.https_listener(&format!("h{number}.test")).unwrap();
            assert!(listener.admits(&format!("n{number}")), "h{number} after {moved}");
        }
        assert!(moved < 70 || made.refusals.is_empty());
    }
    let hosts = [hosts(70), vec!["x/other=own".to_owned()]].concat();
    let made = step(&gateway.listeners, &Vec::from_iter(hosts.iter().map(String::as_str)), &[]);
    assert!(made.refusals.is_empty(), "the listeners that the move has left make room");
}

#[test]
fn our_wildcard_is_only_for_the_hosts_that_its_certificate_names() {
    let wildcard = step(&[], &["x/a=wild"], &[]).listeners.remove(0);
    assert_eq!(["b.test", "*.test", "b.c.test"].map(|it| wildcard.is_for(it)), [true, true, false]);
}
