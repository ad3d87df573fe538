//! A router's pod.

use baton_crds::Router;
use baton_crds::names::{ADMIN_PORT, HUGE_PAGES, SERVING_PORT};
use k8s_openapi::api::core::v1::ResourceRequirements;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use serde_json::Value;

use super::common::{Image, PodBuilder};
use super::probes;

const API_KEYS_FOLDER: &str = "/etc/baton/api-keys";

pub fn template(router: &Router, service_account: String, image: &Image) -> Value {
    let spec = &router.spec;
    let overrides = spec.pod_template.as_ref();
    let mut builder = PodBuilder::new("router", &spec.for_process(), image, overrides);
    builder.pod.service_account_name = Some(service_account);
    builder.set_variable("BATON_ROUTER", router.name_any());
    let (variable, value) = HUGE_PAGES;
    builder.set_variable(variable, value);
    builder.add_port("http", SERVING_PORT);
    builder.add_port("admin", ADMIN_PORT);
    probes::add_over_http(&mut builder.main, "admin");
    // New connections keep coming until every node has dropped the pod from the Service.
    builder.delay_sigterm(3);
    let requests = [
        ("cpu".into(), Quantity("100m".into())),
        ("memory".into(), Quantity("128Mi".into())),
    ];
    builder.main.resources = Some(ResourceRequirements {
        requests: Some(requests.into()),
        ..Default::default()
    });
    if let Some(keys) = &spec.api_keys_secret_ref {
        builder.set_variable("BATON_API_KEYS", API_KEYS_FOLDER);
        builder.mount_secret("baton-api-keys", &keys.name, API_KEYS_FOLDER);
    }
    builder.finish()
}
