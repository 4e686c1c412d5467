//! URLs as sources and as DESTs.

mod results;
