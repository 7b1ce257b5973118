//! Rhizo as its users meet it: the real binary, and the embedding API on a real runtime.

#![allow(clippy::unwrap_used)]

mod agents;
mod crashes;
mod embedding;
mod files;
mod mesh;
mod models;
mod passes;
mod real_model;
mod settings;
mod sim_api;
mod sim_cli;
mod support;
mod survey;
mod terminal;
