pub(crate) fn all() -> Vec<libtest_mimic::Trial> {
    vec![]
}
