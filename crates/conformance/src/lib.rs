//! A conformance suite for streamfence back ends.
