fn main() {
    sstage::hooks::epilog_main();
}
