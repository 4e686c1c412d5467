#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sstage::fuzzing::archive(input));
