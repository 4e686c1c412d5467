//! What a rule returns.

use sstage_base::message::Problem;

pub struct Violation {
    pub problem: Problem,
    /// Without this it only warns, whatever its rule's level.
    pub may_refuse: bool,
    /// The line of the directive that it is about.
    pub line: Option<usize>,
}

impl Violation {
    pub fn new(cause: String, hint: String) -> Self {
        Problem::new(cause).hint(hint).into()
    }

    pub fn refusing_if(self, is_certain: bool) -> Self {
        Self { may_refuse: self.may_refuse && is_certain, ..self }
    }

    pub fn at(self, line: usize) -> Self {
        Self { line: Some(line), ..self }
    }
}

impl From<Problem> for Violation {
    fn from(problem: Problem) -> Self {
        Self { problem, may_refuse: true, line: None }
    }
}
