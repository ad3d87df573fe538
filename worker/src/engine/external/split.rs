//! How a model is divided among a worker's GPUs. It does no I/O.

use std::ops::Range;

use anyhow::{Result, ensure};

/// What `engine.args` say.
#[derive(Debug, Clone, Copy, Default)]
pub struct AskedSplit {
    pub tensor: Option<usize>,
    pub pipeline: Option<usize>,
    /// Context parallelism that takes GPUs of its own.
    pub context: Option<usize>,
    pub data: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Split {
    pub nodes: usize,
    /// Each of these ranks has a scheduler and a cache of its own.
    pub data: usize,
    /// These two are for each data-parallel rank.
    pub tensor: usize,
    pub pipeline: usize,
}

impl Split {
    /// Fills in what was not asked: tensor parallelism fills a node, and pipeline stages span
    /// nodes. `gpus` is per node, and 0 on CPUs.
    pub fn plan(asked: AskedSplit, gpus: usize, nodes: usize) -> Result<Self> {
        let data = asked.data.unwrap_or(1);
        let context = asked.context.unwrap_or(1);
        ensure!(
            data == 1 || data.is_multiple_of(nodes),
            "engine.args ask for {data} data-parallel ranks, which {nodes} nodes cannot share \
             equally; each rank must fit on one node"
        );
        let per_node = gpus.max(1);
        let per_rank = per_node * nodes / data;
        let default_stages = match asked.tensor {
            _ if data > 1 => 1,
            Some(tensor) if tensor * context > per_node => per_rank / (tensor * context),
            _ => nodes,
        };
        let pipeline = asked.pipeline.unwrap_or(default_stages).max(1);
        let tensor = asked
            .tensor
            .unwrap_or(per_rank / (pipeline * context))
            .max(1);
        let split = Self {
            nodes,
            data,
            tensor,
            pipeline,
        };
        // On one node a pool has always been free to leave GPUs unused.
        if !split.is_spread() {
            return Ok(split);
        }
        let used = data * pipeline * tensor * context;
        let sizes = format!(
            "tensor parallelism {tensor}, pipeline parallelism {pipeline} and data parallelism {data}"
        );
        ensure!(
            gpus == 0 || used == gpus * nodes,
            "{sizes} would use {used} GPUs, but a worker has {} (gpus: {gpus}, nodes: {nodes}); \
             change engine.args so that they use all",
            gpus * nodes
        );
        ensure!(
            used.is_multiple_of(nodes),
            "{sizes} give {used} processes, which {nodes} nodes cannot share equally; change \
             engine.args"
        );
        Ok(split)
    }

    /// For Baton's own engines, which divide nothing.
    pub fn none(nodes: usize) -> Self {
        Self {
            nodes,
            data: 1,
            tensor: 1,
            pipeline: 1,
        }
    }

    /// Whether it has more than one node, or more than one scheduler.
    pub fn is_spread(&self) -> bool {
        self.nodes > 1 || self.data > 1
    }

    /// The data-parallel ranks that this member has, or has a part of.
    pub fn ranks_of(&self, member: usize) -> Range<usize> {
        if self.data == 1 {
            return 0..1;
        }
        let per_node = self.data / self.nodes;
        member * per_node..(member + 1) * per_node
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 0 is not asked.
    fn plan([tensor, pipeline, data]: [usize; 3], gpus: usize, nodes: usize) -> Result<[usize; 3]> {
        let asked = |count| Some(count).filter(|count| *count > 0);
        let asked = AskedSplit {
            tensor: asked(tensor),
            pipeline: asked(pipeline),
            data: asked(data),
            context: None,
        };
        let split = Split::plan(asked, gpus, nodes)?;
        Ok([split.tensor, split.pipeline, split.data])
    }

    #[test]
    fn tensors_fill_a_node_and_stages_span_nodes_unless_asked_otherwise() {
        for (asked, gpus, nodes, expected) in [
            ([0, 0, 0], 8, 2, [8, 2, 1]),
            ([8, 0, 0], 8, 2, [8, 2, 1]),
            ([16, 0, 0], 8, 2, [16, 1, 1]),
            ([16, 0, 0], 8, 4, [16, 2, 1]),
            ([0, 1, 0], 8, 2, [16, 1, 1]),
            ([0, 4, 0], 8, 2, [4, 4, 1]),
            ([0, 0, 16], 8, 2, [1, 1, 16]),
            ([0, 0, 4], 8, 2, [4, 1, 4]),
            ([0, 0, 2], 8, 1, [4, 1, 2]),
            ([0, 0, 0], 0, 2, [1, 2, 1]),
            ([2, 0, 0], 0, 2, [2, 1, 1]),
            ([0, 0, 2], 0, 1, [1, 1, 2]),
            ([2, 0, 0], 4, 1, [2, 1, 1]),
        ] {
            assert_eq!(plan(asked, gpus, nodes).unwrap(), expected, "{asked:?}");
        }
    }

    #[test]
    fn a_split_that_does_not_use_every_gpu_once_is_refused() {
        for (asked, gpus, nodes, cause) in [
            ([4, 0, 0], 8, 2, "would use 8 GPUs, but a worker has 16"),
            ([8, 1, 0], 8, 2, "would use 8 GPUs"),
            ([0, 3, 0], 8, 2, "would use 15 GPUs"),
            ([32, 0, 0], 8, 2, "would use 32 GPUs"),
            ([1, 0, 2], 8, 1, "would use 2 GPUs"),
            ([0, 0, 2], 8, 4, "must fit on one node"),
            ([3, 1, 0], 0, 2, "3 processes"),
        ] {
            let error = plan(asked, gpus, nodes).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
