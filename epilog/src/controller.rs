//! The controller's epilog, which prunes checkpoints when a job ends.

fn main() -> std::process::ExitCode {
    sstage::prune::epilog::main()
}
