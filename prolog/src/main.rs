fn main() {
    sstage::hooks::prolog_main();
}
