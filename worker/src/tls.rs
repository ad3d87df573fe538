//! The one TLS provider of the process.

/// All TLS comes from `ring`, which kube uses too and which builds in seconds.
pub fn choose_tls_provider() {
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange, which the default provider \
                  needs a long C build for"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
