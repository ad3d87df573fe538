//! Keeps the generated files in step with the Rust types.
//! `BATON_REGENERATE=1 cargo test` rewrites them.

use std::path::Path;

fn assert_current(path: &str, expected: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    if std::env::var_os("BATON_REGENERATE").is_some() {
        std::fs::write(&path, expected).unwrap();
    }
    let found = std::fs::read_to_string(&path).unwrap_or_default();
    assert!(
        found == expected,
        "{} is out of date; run BATON_REGENERATE=1 cargo test",
        path.display()
    );
}

#[test]
fn the_definitions_are_current() {
    for crd in baton_crds::definitions() {
        let file = format!("{}.yaml", crd["spec"]["names"]["plural"].as_str().unwrap());
        let yaml = format!(
            "# Generated from crds/src. Do not edit.\n{}",
            serde_yaml::to_string(&crd).unwrap()
        );
        assert_current(&format!("crds/{file}"), &yaml);
        assert_current(&format!("charts/baton/files/{file}"), &yaml);
    }
}

fn describe(schema: &serde_json::Value, prefix: &str, table: &mut String) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{prefix}{name}");
        let kind = match field["enum"].as_array() {
            Some(values) => values
                .iter()
                .filter_map(|value| value.as_str())
                .filter(|value| !value.is_empty())
                .collect::<Vec<_>>()
                .join(", "),
            None if field["type"].is_null() && field["pattern"].is_null() => "amount".to_owned(),
            None => field["type"].as_str().unwrap_or("size").to_owned(),
        };
        let required = schema["required"]
            .as_array()
            .is_some_and(|names| names.iter().any(|required| required == name));
        let default = match &field["default"] {
            _ if required => "required".to_owned(),
            serde_json::Value::Null | serde_json::Value::Object(_) => String::new(),
            value => format!("`{}`", value.to_string().trim_matches('"')),
        };
        let meaning = field["description"]
            .as_str()
            .unwrap_or_default()
            .replace('\n', " ");
        table.push_str(&format!("| `{path}` | {kind} | {default} | {meaning} |\n"));
        describe(field, &format!("{path}."), table);
        describe(&field["items"], &format!("{path}[]."), table);
    }
}

#[test]
fn the_field_reference_is_current() {
    let mut page = String::from(
        "# Resources\n\nBoth kinds are namespaced, in `serving.baton.dev/v1alpha1` and in the \
         category `baton`. A size is a number of bytes or a string such as `512Mi`, and an \
         amount is a number or a percentage such as `25%`. This page is generated from `crds/src`.\n",
    );
    for crd in baton_crds::definitions() {
        let spec = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
        let kind = crd["spec"]["names"]["kind"].as_str().unwrap();
        let summary = spec["description"].as_str().unwrap();
        page.push_str(&format!("\n## {kind}\n\n{summary}\n\n"));
        page.push_str("| Field of `spec` | Type | Default | Meaning |\n|---|---|---|---|\n");
        describe(spec, "", &mut page);
    }
    assert_current("docs/resources.md", &page);
}

#[test]
fn a_definition_takes_a_fraction_of_what_client_side_apply_allows() {
    const ANNOTATION_LIMIT: usize = 256 << 10;
    assert!(
        baton_crds::definitions()
            .iter()
            .all(|crd| crd.to_string().len() < ANNOTATION_LIMIT / 8)
    );
}
