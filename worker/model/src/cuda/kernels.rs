//! The compiled kernels of `kernels.cu`, with cuBLAS and the stream that both run on.

use std::io::Result;
use std::sync::Arc;

use baton_cuda::{Blas, Gpu, Kernel, Module, Stream, Target, compile};

pub const KERNEL_SOURCE: &str = include_str!("kernels.cu");

/// These match `kernels.cu`.
pub(super) const THREADS: u32 = 128;
pub(super) const SAMPLING_THREADS: u32 = 1024;
pub(super) const MAX_HEAD_SIZE: usize = 256;
pub(super) const HEADS_PER_PASS: usize = 8;

pub(super) struct Kernels {
    pub blas: Blas,
    pub stream: Stream,
    pub embed: Kernel,
    pub rms_norm: Kernel,
    pub add_bias: Kernel,
    pub gate: Kernel,
    pub rotate_and_store: Kernel,
    pub attend: Kernel,
    pub combine: Kernel,
    pub sample: Kernel,
}

impl Kernels {
    pub fn load(gpu: &Arc<Gpu>, compute_capability: i32) -> Result<Self> {
        // An NVRTC that is older than the GPU has no machine code for it, but the driver can
        // compile its PTX.
        let image = compile(KERNEL_SOURCE, Target::Cubin(compute_capability))
            .or_else(|_| compile(KERNEL_SOURCE, Target::Ptx(80)))?;
        let module = Module::load(gpu, &image)?;
        let stream = Stream::new(gpu)?;
        Ok(Self {
            // SAFETY: the stream is kept beside it, and drops later.
            blas: unsafe { Blas::new(&stream)? },
            stream,
            embed: module.kernel(c"embed")?,
            rms_norm: module.kernel(c"rms_norm")?,
            add_bias: module.kernel(c"add_bias")?,
            gate: module.kernel(c"gate")?,
            rotate_and_store: module.kernel(c"rotate_and_store")?,
            attend: module.kernel(c"attend")?,
            combine: module.kernel(c"combine")?,
            sample: module.kernel(c"sample")?,
        })
    }
}
