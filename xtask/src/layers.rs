//! Checks that there is no import cycle among the top-level modules of each crate.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use xshell::Shell;

/// The modules that each module imports.
type Imports = BTreeMap<String, BTreeSet<String>>;

pub(crate) fn check(shell: &Shell) -> Result<()> {
    for folder in shell.read_dir("crates")? {
        if let Some(circle) = circle(&imports(shell, &folder.join("src"))?) {
            bail!(
                "in {}, these modules import one another: {}; move what they share to a lower one",
                folder.display(),
                circle.join(" -> ")
            );
        }
    }
    Ok(())
}

fn imports(shell: &Shell, source: &Path) -> Result<Imports> {
    let exported = reexports(&shell.read_file(source.join("lib.rs"))?);
    let mut imports = Imports::new();
    let mut paths = shell.read_dir(source)?;
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(shell.read_dir(&path)?);
            continue;
        }
        if path.extension().is_none_or(|it| it != "rs") || path.ends_with("tests.rs") {
            continue;
        }
        let relative = path.strip_prefix(source)?.with_extension("");
        let module = relative.iter().next().unwrap_or_default().to_string_lossy().into_owned();
        let text = shell.read_file(&path)?;
        // Tests may reach anywhere.
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
        let tokens = code.parse().map_err(|error| anyhow!("{}: {error}", path.display()))?;
        let names = crate_paths(tokens).into_iter();
        let used = names.map(|name| exported.get(&name).cloned().unwrap_or(name));
        imports.entry(module.clone()).or_default().extend(used.filter(|used| *used != module));
    }
    Ok(imports)
}

/// The module of each name that `lib` exports with `pub use module::…`.
fn reexports(lib: &str) -> BTreeMap<String, String> {
    let uses = lib.split("pub use ").skip(1);
    let paths = uses.filter_map(|rest| rest.split(';').next()?.split_once("::"));
    let names = |(module, names): (&str, &str)| {
        let names = names.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        Vec::from_iter(names.map(|name| (name.to_owned(), module.to_owned())))
    };
    paths.flat_map(names).collect()
}

/// The first segment of each path that begins with `crate::`.
fn crate_paths(tokens: TokenStream) -> Vec<String> {
    let tokens = Vec::from_iter(tokens);
    let is = |token: &TokenTree, text: &str| match token {
        TokenTree::Ident(word) => word == text,
        TokenTree::Punct(mark) => text.starts_with(mark.as_char()),
        _ => false,
    };
    let mut names = Vec::new();
    for window in tokens.windows(4).filter(|it| is(&it[0], "crate") && is(&it[1], ":")) {
        match &window[3] {
            TokenTree::Group(list) if list.delimiter() == Delimiter::Brace => {
                let list = Vec::from_iter(list.stream());
                let paths = list.split(|token| is(token, ","));
                names.extend(paths.filter_map(|path| path.first().map(ToString::to_string)));
            }
            name => names.push(name.to_string()),
        }
    }
    for token in tokens {
        if let TokenTree::Group(group) = token {
            names.extend(crate_paths(group.stream()));
        }
    }
    names
}

/// The shortest cycle through the first module that is in one.
fn circle(imports: &Imports) -> Option<Vec<&str>> {
    imports.keys().find_map(|start| {
        let mut paths = std::collections::VecDeque::from([vec![start.as_str()]]);
        let mut seen = BTreeSet::new();
        while let Some(path) = paths.pop_front() {
            for next in imports.get(*path.last()?).into_iter().flatten() {
                let longer = [&path[..], &[next.as_str()]].concat();
                if next == start {
                    return Some(longer);
                }
                paths.extend(seen.insert(next).then_some(longer));
            }
        }
        None
    })
}
