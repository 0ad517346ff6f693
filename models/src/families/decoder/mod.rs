//! The layers that all decoders share, under the names that transformers gives their weights.

mod attention;
mod builder;
mod delta_net;
mod feed_forward;

pub use attention::{AttentionShape, Projections};
pub use builder::{Decoder, EMBEDDINGS, OUTPUT_HEAD, Role, STREAM, Style};
pub use delta_net::DeltaNetShape;
pub use feed_forward::ExpertsShape;
