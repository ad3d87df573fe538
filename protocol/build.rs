/// For the messages that a router's `/topology` shows as they are.
const IN_TOPOLOGY: &str = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
/// For those that the pods of one worker send each other.
const IN_A_GROUP: &str = "#[derive(serde::Serialize, serde::Deserialize)]";
const RATE: &str = r#"#[serde(deserialize_with = "crate::topology::read_rate")]"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["worker.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .build_transport(false)
        .message_attribute("Totals", IN_TOPOLOGY)
        .message_attribute("Rates", IN_TOPOLOGY)
        .message_attribute("Adapter", IN_TOPOLOGY)
        .message_attribute("Device", IN_TOPOLOGY)
        .field_attribute(".baton.v1.Rates", RATE)
        .type_attribute("CacheGroup", IN_A_GROUP)
        .type_attribute("ClearRequest", IN_A_GROUP)
        .type_attribute("Reuse", IN_A_GROUP)
        .type_attribute("Source", IN_A_GROUP)
        .type_attribute("Tier", IN_A_GROUP)
        .type_attribute("Topology", IN_A_GROUP)
        .compile_fds(descriptors)?;
    Ok(())
}
