//! Deterministic simulation of a Rhizo mesh.
