//! Moves many spans with one kernel, on a stream of its own. Each call is complete when it returns, so whoever
//! holds the blocks for the call holds them for long enough.

use std::io::Result;
use std::sync::Arc;

use crate::{Gpu, HostBuffer, Kernel, Memory, Module, Stream};

pub const COPY_SOURCE: &str = include_str!("copy.cu");
/// Compiled ahead of time, since a vLLM image need not have NVRTC. A test keeps it current.
const COPY_PTX: &str = include_str!("copy.ptx");

/// Longer copies are cut, so that the kernel's blocks share the work evenly.
const SPAN_BYTES: usize = 64 << 10;
const SPANS_A_LAUNCH: usize = 4096;
/// Enough threads to fill the PCIe link, and few enough to leave the GPU to the forward pass.
const BLOCKS: usize = 64;
const THREADS: u32 = 256;
const BOUNCE_BYTES: usize = 16 << 20;

/// A source, a target and a length, as the kernel reads them.
type Span = [u64; 3];

pub struct Copier {
    // Declared first, so that it has finished before the buffers go.
    stream: Stream,
    kernel: Kernel,
    spans: HostBuffer,
    queued: usize,
    /// For host memory that is not pinned.
    bounce: HostBuffer,
    gpu: Arc<Gpu>,
}

impl Copier {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(gpu)?,
            kernel: Module::load(gpu, COPY_PTX.as_bytes())?.kernel(c"copy_spans")?,
            spans: HostBuffer::new(gpu, SPANS_A_LAUNCH * size_of::<Span>())?,
            queued: 0,
            bounce: HostBuffer::new(gpu, BOUNCE_BYTES)?,
            gpu: gpu.clone(),
        })
    }

    /// Each part is an offset into `target`, and the bytes that go there.
    pub fn upload(&mut self, target: &Memory, parts: &[(usize, &[u8])]) -> Result<()> {
        let mut bounced = 0;
        for (offset, bytes) in parts {
            for (offset, bytes) in (*offset..)
                .step_by(SPAN_BYTES)
                .zip(bytes.chunks(SPAN_BYTES))
            {
                if bounced + SPAN_BYTES > BOUNCE_BYTES {
                    self.run()?;
                    bounced = 0;
                }
                let source = self.gpu.view_of(bytes).unwrap_or_else(|| {
                    self.bounce[bounced..][..bytes.len()].copy_from_slice(bytes);
                    self.take_bounce(&mut bounced, bytes.len())
                });
                self.queue([source, target.at(offset, bytes.len()), bytes.len() as u64])?;
            }
        }
        self.run()
    }

    pub fn download(&mut self, source: &Memory, parts: &mut [(usize, &mut [u8])]) -> Result<()> {
        let (mut bounced, mut waiting) = (0, Vec::new());
        for (offset, bytes) in parts {
            for (offset, bytes) in (*offset..)
                .step_by(SPAN_BYTES)
                .zip(bytes.chunks_mut(SPAN_BYTES))
            {
                if bounced + SPAN_BYTES > BOUNCE_BYTES {
                    self.deliver(&mut waiting)?;
                    bounced = 0;
                }
                let length = bytes.len();
                let target = self.gpu.view_of(bytes).unwrap_or_else(|| {
                    waiting.push((bounced, bytes));
                    self.take_bounce(&mut bounced, length)
                });
                self.queue([source.at(offset, length), target, length as u64])?;
            }
        }
        self.deliver(&mut waiting)
    }

    /// From one GPU allocation to another, each with an offset.
    pub fn transfer(
        &mut self,
        source: (&Memory, usize),
        target: (&Memory, usize),
        bytes: usize,
    ) -> Result<()> {
        for start in (0..bytes).step_by(SPAN_BYTES) {
            let length = SPAN_BYTES.min(bytes - start);
            self.queue([
                source.0.at(source.1 + start, length),
                target.0.at(target.1 + start, length),
                length as u64,
            ])?;
        }
        self.run()
    }

    fn take_bounce(&self, used: &mut usize, bytes: usize) -> u64 {
        let address = self.bounce.address() + *used as u64;
        *used += bytes.next_multiple_of(16);
        address
    }

    fn deliver(&mut self, waiting: &mut Vec<(usize, &mut [u8])>) -> Result<()> {
        self.run()?;
        waiting
            .drain(..)
            .for_each(|(start, bytes)| bytes.copy_from_slice(&self.bounce[start..][..bytes.len()]));
        Ok(())
    }

    fn queue(&mut self, span: Span) -> Result<()> {
        let entry = &mut self.spans[self.queued * size_of::<Span>()..][..size_of::<Span>()];
        entry.copy_from_slice(span.map(u64::to_ne_bytes).as_flattened());
        self.queued += 1;
        if self.queued == SPANS_A_LAUNCH {
            self.run()
        } else {
            Ok(())
        }
    }

    fn run(&mut self) -> Result<()> {
        let count = std::mem::take(&mut self.queued);
        if count > 0 {
            let arguments = [self.spans.address().into(), count.into()];
            // SAFETY: every span was checked against its memory, which the calling method borrows until the wait ends.
            unsafe {
                self.stream
                    .launch(&self.kernel, [count.min(BLOCKS), 1, 1], THREADS, &arguments)?
            };
            self.stream.finish_asleep()?;
        }
        Ok(())
    }
}
