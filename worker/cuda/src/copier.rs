//! Moves many spans with one kernel, on a stream of its own. Each call is complete when it returns,
//! so whoever holds the blocks for the call holds them for long enough.

use std::io::Result;
use std::sync::Arc;

use crate::gpu::Gpu;
use crate::memory::{HostBuffer, Memory};
use crate::module::{Kernel, Module};
use crate::stream::Stream;

pub const COPY_SOURCE: &str = include_str!("copy.cu");
/// Compiled ahead of time, since a vLLM image need not have NVRTC. A test keeps it current.
const COPY_PTX: &str = include_str!("copy.ptx");

/// Longer copies are cut, so that the kernel's blocks share the work evenly.
const SPAN_BYTES: usize = 64 << 10;
const SPANS_PER_LAUNCH: usize = 4096;
/// Enough threads to fill the PCIe link, and few enough to leave the GPU to the forward pass.
const BLOCKS: usize = 64;
const THREADS: u32 = 256;
const BOUNCE_BYTES: usize = 16 << 20;
/// The kernel copies 16 bytes at a time where both addresses allow it.
const ALIGNMENT: usize = 16;

/// As `Span` in `copy.cu`, with addresses as the GPU sees them.
#[repr(C)]
struct Span {
    source: u64,
    target: u64,
    bytes: u64,
}

/// A place in a GPU's memory.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub memory: &'a Memory,
    pub offset: usize,
}

/// Downloaded bytes that have yet to leave the bounce buffer.
struct Bounced<'a> {
    start: usize,
    target: &'a mut [u8],
}

pub struct Copier {
    // Declared first, so that it has finished before the buffers go.
    stream: Stream,
    kernel: Kernel,
    spans: HostBuffer,
    queued: usize,
    /// For host memory that is not page-locked.
    bounce: HostBuffer,
    gpu: Arc<Gpu>,
}

impl Copier {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(gpu)?,
            kernel: Module::load(gpu, COPY_PTX.as_bytes())?.kernel(c"copy_spans")?,
            spans: HostBuffer::new(gpu, SPANS_PER_LAUNCH * size_of::<Span>())?,
            queued: 0,
            bounce: HostBuffer::new(gpu, BOUNCE_BYTES)?,
            gpu: gpu.clone(),
        })
    }

    /// Each part is an offset into `target`, and the bytes that go there.
    pub fn upload(&mut self, target: &Memory, parts: &[(usize, &[u8])]) -> Result<()> {
        let mut bounce_used = 0;
        for (part_offset, part) in parts {
            for (index, bytes) in part.chunks(SPAN_BYTES).enumerate() {
                if bounce_used + SPAN_BYTES > BOUNCE_BYTES {
                    self.run()?;
                    bounce_used = 0;
                }
                let source = match self.gpu.view_of(bytes) {
                    Some(address) => address,
                    None => {
                        self.bounce[bounce_used..][..bytes.len()].copy_from_slice(bytes);
                        self.take_bounce(&mut bounce_used, bytes.len())
                    }
                };
                self.queue(Span {
                    source,
                    target: target.at(part_offset + index * SPAN_BYTES, bytes.len()),
                    bytes: bytes.len() as u64,
                })?;
            }
        }
        self.run()
    }

    /// Each part is an offset into `source`, and the bytes to fill from there.
    pub fn download(&mut self, source: &Memory, parts: &mut [(usize, &mut [u8])]) -> Result<()> {
        let mut bounce_used = 0;
        let mut bounced = Vec::new();
        for (part_offset, part) in parts {
            for (index, bytes) in part.chunks_mut(SPAN_BYTES).enumerate() {
                if bounce_used + SPAN_BYTES > BOUNCE_BYTES {
                    self.run_and_deliver(&mut bounced)?;
                    bounce_used = 0;
                }
                let length = bytes.len();
                let target = match self.gpu.view_of(bytes) {
                    Some(address) => address,
                    None => {
                        bounced.push(Bounced {
                            start: bounce_used,
                            target: bytes,
                        });
                        self.take_bounce(&mut bounce_used, length)
                    }
                };
                self.queue(Span {
                    source: source.at(*part_offset + index * SPAN_BYTES, length),
                    target,
                    bytes: length as u64,
                })?;
            }
        }
        self.run_and_deliver(&mut bounced)
    }

    /// From one GPU allocation to another.
    pub fn transfer(&mut self, source: Location, target: Location, bytes: usize) -> Result<()> {
        for start in (0..bytes).step_by(SPAN_BYTES) {
            let length = SPAN_BYTES.min(bytes - start);
            self.queue(Span {
                source: source.memory.at(source.offset + start, length),
                target: target.memory.at(target.offset + start, length),
                bytes: length as u64,
            })?;
        }
        self.run()
    }

    /// Gives the address of the bounce buffer's next `bytes`, and counts them as used.
    fn take_bounce(&self, used: &mut usize, bytes: usize) -> u64 {
        let address = self.bounce.address() + *used as u64;
        *used += bytes.next_multiple_of(ALIGNMENT);
        address
    }

    fn run_and_deliver(&mut self, bounced: &mut Vec<Bounced>) -> Result<()> {
        self.run()?;
        for Bounced { start, target } in bounced.drain(..) {
            target.copy_from_slice(&self.bounce[start..][..target.len()]);
        }
        Ok(())
    }

    fn queue(&mut self, span: Span) -> Result<()> {
        let fields = [span.source, span.target, span.bytes].map(u64::to_ne_bytes);
        let entry = &mut self.spans[self.queued * size_of::<Span>()..][..size_of::<Span>()];
        entry.copy_from_slice(fields.as_flattened());
        self.queued += 1;
        if self.queued == SPANS_PER_LAUNCH {
            self.run()?;
        }
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        let count = std::mem::take(&mut self.queued);
        if count > 0 {
            let arguments = [self.spans.address().into(), count.into()];
            // SAFETY: every span was checked against its memory, which the calling method borrows
            // until the wait ends.
            unsafe {
                self.stream
                    .launch(&self.kernel, [count.min(BLOCKS), 1, 1], THREADS, &arguments)?
            };
            self.stream.finish_asleep()?;
        }
        Ok(())
    }
}
