//! The KV cache of an engine in another process. A block's bytes are its pages of every layer, end to end.

mod layout;
mod shared_file;

use std::io;

pub use self::layout::{Layer, Piece, pieces};
pub use self::shared_file::SharedFile;

/// Memory that the engine has shared. Both calls are complete when they return.
pub trait Region: Send + Sync {
    fn bytes(&self) -> usize;
    /// Each part is an offset, and as many bytes as are to be copied from or to it.
    fn gather(&self, parts: Vec<(usize, &mut [u8])>) -> io::Result<()>;
    fn scatter(&self, parts: Vec<(usize, &[u8])>) -> io::Result<()>;
}

pub struct OutsideCache {
    regions: Vec<(Box<dyn Region>, Vec<Piece>)>,
    blocks: usize,
}

impl OutsideCache {
    pub fn new(regions: Vec<(Box<dyn Region>, Vec<Piece>)>, blocks: usize) -> io::Result<Self> {
        let fits = |(region, pieces): &(Box<dyn Region>, Vec<Piece>)| {
            pieces
                .iter()
                .all(|piece| piece.end(blocks).is_some_and(|end| end <= region.bytes()))
        };
        if !regions.iter().all(fits) {
            return Err(io::Error::other("a tensor reaches beyond its memory"));
        }
        Ok(Self { regions, blocks })
    }

    pub fn block_bytes(&self) -> usize {
        self.regions
            .iter()
            .flat_map(|(_, pieces)| pieces)
            .map(|piece| piece.bytes)
            .sum()
    }

    /// Each target comes with its block, which the engine must have finished writing, and must keep until this returns.
    pub fn read(&self, mut targets: Vec<(usize, &mut [u8])>) -> io::Result<()> {
        targets
            .iter()
            .try_for_each(|(block, _)| self.check(*block))?;
        for (region, pieces) in &self.regions {
            let mut parts = Vec::new();
            for (block, rest) in &mut targets {
                parts.extend(pieces.iter().map(|piece| {
                    (
                        piece.at(*block),
                        rest.split_off_mut(..piece.bytes)
                            .expect("it is a block long"),
                    )
                }));
            }
            region.gather(parts)?;
        }
        Ok(())
    }

    /// The engine must have set the block aside for this.
    pub fn write(&self, block: usize, mut bytes: &[u8]) -> io::Result<()> {
        self.check(block)?;
        let mut part = |piece: &Piece| {
            (
                piece.at(block),
                bytes.split_off(..piece.bytes).expect("it is a block long"),
            )
        };
        self.regions
            .iter()
            .try_for_each(|(region, pieces)| region.scatter(pieces.iter().map(&mut part).collect()))
    }

    fn check(&self, block: usize) -> io::Result<()> {
        if block < self.blocks {
            Ok(())
        } else {
            Err(io::Error::other(format!("the engine has no block {block}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_its_page_of_each_layer() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, b"..aabbccAABBCC").unwrap();
        let open = |blocks| {
            let pieces = [0, 6].map(|offset| Piece {
                offset,
                stride: 2,
                bytes: 2,
            });
            OutsideCache::new(
                vec![(
                    Box::new(SharedFile::open(file.path(), 2).unwrap()),
                    pieces.into(),
                )],
                blocks,
            )
        };
        let (cache, mut block) = (open(3).unwrap(), [0; 4]);
        cache.read(vec![(1, &mut block)]).unwrap();
        cache.write(2, b"xyXY").unwrap();
        assert_eq!(
            (&block, &std::fs::read(&file).unwrap()[..]),
            (b"bbBB", &b"..aabbxyAABBXY"[..])
        );
        assert!(cache.read(vec![(3, &mut block)]).is_err() && open(4).is_err());
    }
}
