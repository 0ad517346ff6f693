use sha2::{Digest, Sha256};

/// The id of a tool call or an item within a reply. Every gateway makes the same one.
pub fn part_id(kind: &str, request_id: &str, position: [usize; 2]) -> String {
    format!("{kind}_{}", hex::encode(&Sha256::digest(format!("{request_id} {position:?}"))[..12]))
}
