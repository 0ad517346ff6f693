//! The real binary, with real processes and sockets.

mod adoption;
mod api;
mod bench;
mod bench_mock;
mod chaos;
mod checkpoints;
mod connections;
mod culprits;
mod deploy;
mod gpu;
mod gpu_choice;
mod gpu_support;
mod hub;
mod lifecycle;
mod limits;
mod recovery;
mod reference;
mod refusals;
mod sandbox;
mod startup;
mod support;
mod tenants;
