fn main() -> std::process::ExitCode {
    sstage::cli::main()
}
