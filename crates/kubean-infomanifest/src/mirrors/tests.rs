use super::*;

const TODAYS: &str = r#"imageRepo:
  kubeImageRepo: "mirror.test:5000/registry.k8s.io"
  otherImageRepo: mirror.test
imageRepoAuth:
  - imageRepoAddress: mirror.test:5000
    passwordBase64: aHVudGVyMg==
yumRepos:
  external: []
  centos: ['http://mirror.test/\$releasever']
hostsMap:
  - {domain: mirror.test, address: 192.0.2.1}
"#;

const OLDEST: &str =
    "registryRepo: old.test\nfilesRepo: http://old.test\nyumRepo: [http://old.test/yum]";

fn schema(fields: Value) -> Schema {
    Schema(serde_json::from_value(fields).unwrap())
}

fn todays_schema() -> Schema {
    schema(
        json!({"imageRepo": null, "imageRepoAuth": null, "imageRepoScheme": "https", "filesRepo": null, "yumRepos": null, "hostsMap": null}),
    )
}

fn fit(text: &str, schema: &Schema, mode: Mode) -> Fitted {
    parse::mirrors(text).unwrap_or_else(|mistake| panic!("{mistake}: {text}")).fit(schema, mode)
}

fn stored(text: &str) -> Value {
    fit(text, &todays_schema(), Mode::Shared).value
}

#[test]
fn every_way_to_type_them_gives_the_same_mirrors() {
    let expected = json!({
        "imageRepo": {"kubeImageRepo": "mirror.test:5000/registry.k8s.io", "otherImageRepo": "mirror.test"},
        "imageRepoAuth": [{"imageRepoAddress": "mirror.test:5000", "userName": "", "passwordBase64": "aHVudGVyMg=="}],
        "imageRepoScheme": "https",
        "yumRepos": {"external": [], "centos": [r"http://mirror.test/\$releasever"]},
        "hostsMap": [{"domain": "mirror.test", "address": "192.0.2.1"}],
    });
    let indented: String = TODAYS.lines().map(|line| format!("      {line}  \n")).collect();
    for form in [
        TODAYS.to_owned(),
        format!("\n{indented}"),
        format!("\u{feff}{}", indented.replace('\n', "\r\n")),
        TODAYS
            .replace("imageRepo:", "IMAGEREPO:")
            .replace("passwordBase64", "PasswordBASE64")
            .replace("domain", "Domain"),
        format!("# Ours\n---\n{TODAYS}---\n# The end\n"),
        format!("---\n---\n{TODAYS}...\n"),
        format!("hostsMap: [{{domain: first}}]\nfilesRepo: ''\nimageRepoScheme:\n{TODAYS}"),
        expected.to_string(),
        format!("{expected:#}").replace("  ", "\t"),
    ] {
        let fitted = fit(&form, &todays_schema(), Mode::Shared);
        assert_eq!((&fitted.value, fitted.remarks), (&expected, Vec::new()), "{form}");
    }
}

#[test]
fn what_would_have_no_effect_or_fail_later_is_named() {
    for (text, remark) in [
        (format!("{TODAYS}---\nfilesRepo: a"), "a second ---"),
        (format!("{TODAYS}---\nfilesRepo: [broken"), "a second ---"),
        (format!("{TODAYS}imageRepoScheme: http://"), "just http or https"),
        (TODAYS.replace("aHVudGVyMg==", "hunter2"), "not base64"),
        (TODAYS.replace("aHVudGVyMg==", "password"), "not base64"),
    ] {
        let Fitted { value, remarks } = fit(&text, &todays_schema(), Mode::Shared);
        assert!(matches!(&remarks[..], [only] if only.contains(remark)), "{remarks:?}");
        assert!(value["filesRepo"].is_null() && value["hostsMap"].is_array(), "{value}");
    }
}

#[test]
fn numbers_and_booleans_become_the_strings_that_go_makes() {
    for (scalar, expected) in [
        ("5000", "5000"),
        ("017", "15"),
        ("1.10", "1.1"),
        ("1e10", "1e+10"),
        ("no", "false"),
        ("'1.10'", "1.10"),
    ] {
        assert_eq!(stored(&format!("filesRepo: {scalar}"))["filesRepo"], expected);
    }
}

#[test]
fn only_an_empty_map_clears_them() {
    assert_eq!(stored("{}"), json!({"imageRepoScheme": "https"}));
    for blank in [
        "",
        " \r\n",
        "# later\n",
        "---\n",
        "null",
        "imageRepoScheme: http\nimageRepo:\nfilesRepo: ''",
    ] {
        assert_eq!(parse::mirrors(blank).err(), Some(Mistake::Blank), "{blank}");
    }
}

#[test]
fn a_mistake_names_its_line_and_never_a_password() {
    for (text, expected) in [
        ("filesRepo: a\nimageRepo: [hunter2]", "line 2: imageRepo must be a map"),
        ("imageRepo: hunter2", "line 1: imageRepo must be a map"),
        ("yumRepos:\n  a: hunter2", "line 2: each value of yumRepos must be a list"),
        (
            "imageRepoAuth:\n  - userName: a\n    passwordBase64: [hunter2]",
            "line 3: passwordBase64 must be a string",
        ),
        (
            "imageRepoAuth:\n  - passwordBase64:hunter2",
            "line 2: each item of imageRepoAuth must be a map",
        ),
        ("imageRepoAuth:\n  - passwordBase64: *hunter2", "line 2, column"),
        ("imageRepo:\n\tkubeImageRepo: hunter2", "line 2, column"),
        ("- hunter2", "line 1: localService must be a map"),
        ("\nimagerepos: {a: hunter2}", "line 2: the key imagerepos is unknown"),
    ] {
        let mistake = parse::mirrors(text).err().unwrap().to_string();
        assert!(mistake.starts_with(expected) && !mistake.contains("hunter"), "{mistake}");
    }
    let remarks =
        fit("filesRepo: a\nfileRepo: b\nimageRepoAuth: [{hunter}]", &todays_schema(), Mode::Shared)
            .remarks;
    assert_eq!(
        remarks,
        ["line 2: the key fileRepo is unknown", "line 3: the key there is unknown"]
    );
}

#[test]
fn older_forms_are_mended_only_in_exclusive_mode() {
    let shared = fit(OLDEST, &todays_schema(), Mode::Shared);
    assert_eq!(shared.value, json!({"filesRepo": "http://old.test", "imageRepoScheme": "https"}));
    assert!(
        shared.remarks[0].starts_with("registryRepo is ignored")
            && shared.remarks[1].starts_with("yumRepo is ignored")
    );

    let mixed = format!("{OLDEST}\nimageRepo: {{QuayImageRepo: new.test}}");
    let exclusive = fit(&mixed, &todays_schema(), Mode::Exclusive);
    let registries =
        REGISTRIES.map(|key| (key, if key == "quayImageRepo" { "new.test" } else { "old.test" }));
    assert_eq!(exclusive.value["imageRepo"], Value::from_iter(registries));
    assert_eq!(
        (&exclusive.value["yumRepos"], exclusive.remarks),
        (&json!({"external": ["http://old.test/yum"]}), Vec::new())
    );
    assert!(
        fit(&mixed, &todays_schema(), Mode::Shared).remarks[0]
            .starts_with("imageRepo.QuayImageRepo is kept")
    );
}

#[test]
fn an_older_crd_gets_the_fields_that_it_has() {
    let of_v040 = schema(json!({"imageRepo": null, "filesRepo": null, "yumRepo": null}));
    let fitted = fit(&format!("{OLDEST}\nimageRepoScheme: http"), &of_v040, Mode::Exclusive);
    assert_eq!(
        Vec::from_iter(fitted.value.as_object().unwrap().keys()),
        ["filesRepo", "imageRepo", "yumRepo"]
    );
    assert_eq!(
        fitted.remarks,
        ["imageRepoScheme is ignored: the installed CRD is too old to have it"]
    );
}

#[test]
fn fuzz_the_mirrors() {
    mc_fuzz::text(&[TODAYS, OLDEST], |text| {
        let mirrors = parse::mirrors(text);
        let said =
            mirrors.as_ref().map_or_else(|mistake| vec![mistake.clone()], |it| it.remarks.clone());
        assert!(said.iter().all(|mistake| !mistake.to_string().contains("aHVudGVyMg")), "{said:?}");
        mirrors.map(|mirrors| mirrors.fit(&todays_schema(), Mode::Shared)).is_ok()
    });
}

#[test]
fn mirrors_that_blow_up_are_refused_as_that() {
    for bomb in mc_fuzz::alias_bombs() {
        if bomb.len() > crate::api::LARGEST {
            assert!(matches!(parse::mirrors(&bomb), Err(Mistake::TooLarge)));
        } else {
            assert!(matches!(parse::mirrors(&bomb), Err(Mistake::Excess(_))));
        }
    }
}
