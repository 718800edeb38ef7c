//! Links the binary and the tests to libtorch as `backend/build.rs` says.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let arguments =
        std::env::var("DEP_TURNWISE_BACKEND_LINK_ARGUMENTS").expect("set by the backend");
    for argument in arguments.split('\t') {
        println!("cargo::rustc-link-arg={argument}");
    }
}
