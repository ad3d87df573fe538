//! Downloads the test model if need be, and prints its folder.

#[tokio::main]
async fn main() {
    println!("{}", baton_e2e::smollm2_folder().await.display());
}
