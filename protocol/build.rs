fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["worker.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .build_transport(false)
        .message_attribute("Totals", "#[derive(serde::Serialize)]")
        .message_attribute("Rates", "#[derive(serde::Serialize)]")
        .message_attribute("Device", "#[derive(serde::Serialize)]")
        .type_attribute("CacheGroup", "#[derive(serde::Deserialize)]")
        .compile_fds(descriptors)?;
    Ok(())
}
