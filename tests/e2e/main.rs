//! Rhizo as its users meet it: the real binary, and the embedding API on a real runtime.

#![allow(clippy::unwrap_used)]

mod acp;
mod agents;
mod approvals;
mod catalog;
mod code_mode;
mod conversations;
mod crashes;
mod dashboard;
mod dialects;
mod embedding;
mod escapes;
mod extensions;
mod files;
mod http;
mod images;
mod inbox;
mod installs;
mod mcp;
mod mcp_settings;
mod mesh;
mod models;
mod nodes;
mod outside;
mod passes;
mod pipeline;
mod real_model;
mod released;
mod replay;
mod retention;
mod sandbox;
mod script_habits;
mod service;
mod settings;
mod shell;
mod sim_api;
mod sim_cli;
mod skills;
mod steering;
mod support;
mod survey;
mod terminal;
mod transports;
mod workspaces;
