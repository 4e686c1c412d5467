//! The program as a `Store` sees it. The module's name keeps these out of `make test`.

mod objects;
