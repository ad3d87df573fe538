//! Workers with an external engine, for which a scripted `vllm` stands in. `e2e/tests/vllm.rs` runs
//! the same conformance suite on real vLLM.

use baton_e2e::TinyModel;
use baton_e2e::conformance::{self, Subject};
use baton_e2e::scripted_vllm::{self, Launcher};

const ENTRY_TEST: &str = "external::scripted_vllm_program";

#[tokio::test]
#[ignore = "it is no test, but the program that the tests below start as `vllm`"]
async fn scripted_vllm_program() {
    scripted_vllm::main().await;
}

struct Scripted {
    subject: Subject,
    _launcher: Launcher,
    _model: TinyModel,
}

impl Scripted {
    fn new() -> Self {
        Self::with_prelude("")
    }

    fn with_prelude(shell_commands: &str) -> Self {
        let model = TinyModel::new(1);
        let launcher = Launcher::new(ENTRY_TEST, shell_commands);
        let subject = Subject {
            kind: "VLLM",
            model: model.as_ref().to_owned(),
            block_bytes: scripted_vllm::BLOCK_BYTES,
            program_folder: Some(launcher.folder().to_owned()),
            scheduler_process: ENTRY_TEST,
            server_process: ENTRY_TEST,
        };
        Self {
            subject,
            _launcher: launcher,
            _model: model,
        }
    }
}

#[tokio::test]
async fn one_worker_with_tiers_conforms() {
    let scripted = Scripted::new();
    conformance::one_worker_with_tiers(&scripted.subject, async |_| {}).await;
}

#[tokio::test]
async fn prefill_and_decode_workers_conform() {
    let scripted = Scripted::new();
    conformance::prefill_and_decode_workers(&scripted.subject, "Baton").await;
}
