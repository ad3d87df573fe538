//! Prints the folder of a model of the Hub, downloading it if need be. By default it is the test model.

#[tokio::main]
async fn main() {
    let name = std::env::args().nth(1).unwrap_or(baton_e2e::SMOLLM2.into());
    println!("{}", baton_e2e::hub_folder(&name).await.display());
}
