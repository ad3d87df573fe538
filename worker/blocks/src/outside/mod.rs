//! The KV cache of an engine in another process. A block's bytes are its pages of every layer, end
//! to end.

mod layout;
mod shared_file;

use std::io;

pub use self::layout::{Layer, Piece, pieces};
pub use self::shared_file::SharedFile;
pub use crate::region::Region;

pub struct OutsideCache {
    /// Each with the pieces that a block has in it.
    regions: Vec<(Box<dyn Region>, Vec<Piece>)>,
    blocks: usize,
}

impl OutsideCache {
    pub fn new(regions: Vec<(Box<dyn Region>, Vec<Piece>)>, blocks: usize) -> io::Result<Self> {
        for (region, pieces) in &regions {
            let fits = |piece: &Piece| piece.end(blocks).is_some_and(|end| end <= region.bytes());
            if !pieces.iter().all(fits) {
                return Err(io::Error::other("a tensor reaches beyond its memory"));
            }
        }
        Ok(Self { regions, blocks })
    }

    pub fn block_bytes(&self) -> usize {
        let pieces = self.regions.iter().flat_map(|(_, pieces)| pieces);
        pieces.map(|piece| piece.bytes).sum()
    }

    /// Each target comes with its block, which the engine must have finished writing, and must keep
    /// until this returns.
    pub fn read(&self, mut targets: Vec<(usize, &mut [u8])>) -> io::Result<()> {
        for (block, _) in &targets {
            self.check(*block)?;
        }
        for (region, pieces) in &self.regions {
            let mut parts = Vec::new();
            for (block, unfilled) in &mut targets {
                for piece in pieces {
                    let part = unfilled
                        .split_off_mut(..piece.bytes)
                        .expect("it is a block long");
                    parts.push((piece.at(*block), part));
                }
            }
            region.gather(parts)?;
        }
        Ok(())
    }

    /// The engine must have set the block aside for this.
    pub fn write(&self, block: usize, mut bytes: &[u8]) -> io::Result<()> {
        self.check(block)?;
        for (region, pieces) in &self.regions {
            let mut parts = Vec::new();
            for piece in pieces {
                let part = bytes.split_off(..piece.bytes).expect("it is a block long");
                parts.push((piece.at(block), part));
            }
            region.scatter(parts)?;
        }
        Ok(())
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
            let region = SharedFile::open(file.path(), 2).unwrap();
            OutsideCache::new(vec![(Box::new(region), pieces.into())], blocks)
        };
        let cache = open(3).unwrap();
        let mut block = [0; 4];
        cache.read(vec![(1, &mut block)]).unwrap();
        assert_eq!(&block, b"bbBB");
        cache.write(2, b"xyXY").unwrap();
        assert_eq!(std::fs::read(&file).unwrap(), b"..aabbxyAABBXY");
        assert!(cache.read(vec![(3, &mut block)]).is_err() && open(4).is_err());
    }
}
