//! The Helm chart's values.

use std::fs;
use std::path::Path;

use baton_e2e::run;
use serde_json::Value;
use tokio::process::Command;

use crate::release::{Release, copy_folder, in_repository, read_value};
use crate::schema::{breaking_changes, leaf_fields};

const CHART: &str = "charts/baton";
const DEFAULTS: &str = "charts/baton/values.yaml";
const SCHEMA: &str = "charts/baton/values.schema.json";
/// Accepted for a parent chart's sake, and never read.
const UNUSED_VALUES: [&str; 2] = ["/global", "/enabled"];

#[test]
fn every_value_is_still_in_the_schema() {
    let current = read_value(&in_repository(SCHEMA));
    for release in Release::all() {
        let changes = breaking_changes(&read_value(&release.path(SCHEMA)), &current, "values");
        assert!(changes.is_empty(), "since {release}: {changes:#?}");
    }
}

#[tokio::test]
#[ignore = "run by `e2e/run chart`"]
async fn with_helm_every_value_still_has_an_effect() {
    let chart = in_repository(CHART);
    for release in Release::all() {
        let values = read_value(&release.path("every-value.yaml"));
        let with_all = render(&chart, &values).await;
        for pointer in leaf_fields(&read_value(&release.path(SCHEMA)), "") {
            let (parent, name) = pointer.rsplit_once('/').unwrap();
            let mut others = values.clone();
            let siblings = others.pointer_mut(parent).and_then(Value::as_object_mut);
            let removed = siblings.and_then(|siblings| siblings.remove(name));
            assert!(
                removed.is_some(),
                "every-value.yaml of {release} lacks {pointer}"
            );

            if !UNUSED_VALUES.contains(&pointer.as_str()) {
                let has_effect = render(&chart, &others).await != with_all;
                assert!(has_effect, "{pointer} of {release} has no effect");
            }
        }
    }
}

/// `helm upgrade --reuse-values` replaces the new chart's defaults with the old one's, so the
/// templates must cope without any value that has been added since.
#[tokio::test]
#[ignore = "run by `e2e/run chart`"]
async fn with_helm_an_upgrade_may_reuse_the_old_values() {
    for release in Release::all() {
        let chart = tempfile::tempdir().unwrap();
        copy_folder(&in_repository(CHART), chart.path());
        fs::copy(release.path(DEFAULTS), chart.path().join("values.yaml")).unwrap();
        for file in [DEFAULTS, "every-value.yaml"] {
            let rendered = render(chart.path(), &read_value(&release.path(file))).await;
            assert!(rendered.contains("kind: Deployment"), "{rendered}");
        }
    }
}

async fn render(chart: &Path, values: &Value) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = Command::new("helm");
    helm.args(["template", "baton"]).arg(chart);
    run(helm.arg("--values").arg(file.path())).await.unwrap()
}
