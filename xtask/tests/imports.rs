//! No file of a shipped crate imports, by any way round, from a file that imports from it.
//!
//! A name counts for the file that defines it. Declaring or re-exporting a child is no import, and tests are not read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The segments of a path, such as `crate::a::B`.
type Segments = Vec<String>;

const DEFINING: [&str; 7] = ["const", "enum", "fn", "static", "struct", "trait", "type"];
/// Longer chains of re-exports are names of other crates that refer to themselves.
const LONGEST_CHAIN: usize = 8;

#[derive(Default)]
struct Module {
    file: PathBuf,
    defined: BTreeSet<String>,
    /// By the name under which each is known here.
    imported: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    re_exported: Vec<Segments>,
    mentioned: BTreeSet<Segments>,
}

/// The modules of one crate, by their paths from its root.
struct Crate(BTreeMap<Segments, Module>);

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|token| match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => text == "{}",
        token => token.to_string().replace(' ', "") == text,
    })
}

fn defines(token: Option<&TokenTree>) -> bool {
    DEFINING.iter().any(|word| is(token, word))
}

/// Each path of a `use` declaration, with the name that it gets.
fn use_tree(tokens: &[TokenTree], mut path: Segments) -> Vec<(String, Segments)> {
    for (at, token) in tokens.iter().enumerate() {
        match (token, token.to_string().as_str()) {
            (TokenTree::Group(group), _) => {
                let inner: Vec<_> = group.stream().into_iter().collect();
                let branches = inner.split(|token| is(Some(token), ",")).filter(|it| !it.is_empty());
                return branches.flat_map(|branch| use_tree(branch, path.clone())).collect();
            }
            (_, "as") => return vec![(tokens[at + 1].to_string(), path)],
            (_, "*") => return vec![("*".into(), path)],
            (_, "self") if !path.is_empty() => {}
            (TokenTree::Ident(_), name) => path.push(name.into()),
            _ => {}
        }
    }
    vec![(path.last().cloned().unwrap_or_default(), path)]
}

fn child(parent: &[String], name: &str) -> Segments {
    [parent, &[name.into()]].concat()
}

impl Crate {
    fn read(root: &Path) -> Result<Self> {
        let mut this = Self(BTreeMap::new());
        this.read_file(&root.with_file_name(""), root, &[])?;
        Ok(this)
    }

    fn read_file(&mut self, source: &Path, file: &Path, here: &[String]) -> Result<()> {
        let tokens = fs::read_to_string(file)?.parse().map_err(|error| anyhow!("{file:?}: {error}"))?;
        self.0.entry(here.into()).or_default().file = file.into();
        self.read_tokens(source, here, tokens, true)
    }

    fn read_tokens(&mut self, source: &Path, here: &[String], tokens: TokenStream, top: bool) -> Result<()> {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            let before = |steps| tokens.get(at.wrapping_sub(steps));
            let end = |ends: &[&str]| {
                let is_end = |at: &usize| ends.iter().any(|end| is(tokens.get(*at), end));
                (at..tokens.len()).find(is_end).unwrap_or(tokens.len())
            };
            let module = self.0.entry(here.into()).or_default();
            match token {
                TokenTree::Group(_) if is(before(1), "#") && is(Some(token), "[cfg(test)]") => {
                    at = end(&[";", "{}"]);
                }
                TokenTree::Group(group) => self.read_tokens(source, here, group.stream(), false)?,
                TokenTree::Ident(word) if word == "use" && !is(tokens.get(at + 1), "<") => {
                    let is_public = is(before(1), "pub") || is(before(2), "pub");
                    for (name, path) in use_tree(&tokens[at + 1..end(&[";"])], Vec::new()) {
                        if is_public {
                            module.re_exported.push(path.clone());
                        } else {
                            module.mentioned.insert(path.clone());
                        }
                        if name == "*" {
                            module.globs.push(path);
                        } else {
                            module.imported.insert(name, path);
                        }
                    }
                    at = end(&[";"]);
                }
                TokenTree::Ident(word) if word == "mod" => {
                    let path = child(here, &tokens[at + 1].to_string());
                    if let TokenTree::Group(body) = &tokens[at + 2] {
                        let file = module.file.clone();
                        self.0.entry(path.clone()).or_default().file = file;
                        self.read_tokens(source, &path, body.stream(), true)?;
                    } else {
                        let stem = source.join(path.join("/"));
                        let file = Some(stem.with_extension("rs")).filter(|file| file.exists());
                        self.read_file(source, &file.unwrap_or(stem.join("mod.rs")), &path)?;
                    }
                    at += 2;
                }
                TokenTree::Ident(name) if defines(before(1)) && !is(before(2), "'") => {
                    module.defined.extend(top.then(|| name.to_string()));
                }
                TokenTree::Ident(first) if !is(before(1), ".") || is(before(2), ".") => {
                    let mut path = vec![first.to_string()];
                    while let Some([one, two, TokenTree::Ident(next)]) = tokens.get(at + 1..at + 4)
                        && is(Some(one), ":")
                        && is(Some(two), ":")
                    {
                        path.push(next.to_string());
                        at += 3;
                    }
                    let is_called = matches!(tokens.get(at + 1), Some(TokenTree::Group(arguments))
                        if arguments.delimiter() == Delimiter::Parenthesis);
                    // Any other single word is a variable or a field.
                    if path.len() > 1 || is_called || path[0].starts_with(char::is_uppercase) {
                        module.mentioned.insert(path);
                    }
                }
                _ => {}
            }
            at += 1;
        }
        Ok(())
    }

    /// The module that defines what `path` names, seen from `here`. `None` for a module, or for another crate's item.
    fn home(&self, here: &[String], path: &[String], depth: usize) -> Option<Segments> {
        let (module, (first, rest)) = (self.0.get(here)?, path.split_first()?);
        let onward = |start: &Segments, rest: &[String]| {
            (depth < LONGEST_CHAIN).then(|| self.home(here, &[start, rest].concat(), depth + 1))?
        };
        match first.as_str() {
            "crate" => self.home(&[], rest, depth),
            "self" => self.home(here, rest, depth),
            "super" => self.home(here.split_last()?.1, rest, depth),
            // A function may have its module's name.
            _ if !rest.is_empty() && self.0.contains_key(&child(here, first)) => {
                self.home(&child(here, first), rest, depth)
            }
            _ if module.defined.contains(first) => Some(here.into()),
            _ => match module.imported.get(first) {
                Some(start) => onward(start, rest),
                // A glob's own path does not go through a glob.
                None if module.globs.iter().any(|glob| glob[0] == *first) => None,
                None => module.globs.iter().find_map(|glob| onward(glob, path)),
            },
        }
    }

    /// For each file, the files that it imports from, each with one of the names.
    fn imports(&self) -> BTreeMap<&Path, BTreeMap<&Path, String>> {
        let mut imports = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (here, module) in &self.0 {
            let found = |path: &Segments| Some((self.home(here, path, 0)?, path.join("::")));
            let passed_on = module.re_exported.iter().filter_map(found);
            let not_from_children = passed_on.filter(|(home, _)| !home.starts_with(here));
            for (home, name) in module.mentioned.iter().filter_map(found).chain(not_from_children) {
                let file = self.0[&home].file.as_path();
                if file != module.file {
                    imports.entry(module.file.as_path()).or_default().entry(file).or_insert(name);
                }
            }
        }
        imports
    }

    /// Every import that is a part of a circle.
    fn circular_imports(&self, folder: &Path) -> Vec<String> {
        let imports = self.imports();
        let leads_to = |start: &Path, goal: &Path| {
            let (mut seen, mut open) = (BTreeSet::new(), vec![start]);
            while let Some(file) = open.pop() {
                let next = imports.get(file).into_iter().flat_map(BTreeMap::keys);
                open.extend(next.filter(|next| seen.insert(**next)));
            }
            seen.contains(goal)
        };
        let short = |file: &Path| file.strip_prefix(folder).unwrap_or(file).display().to_string();
        let all = imports.iter().flat_map(|(from, all)| all.iter().map(move |(to, name)| (from, to, name)));
        all.filter(|(from, to, _)| leads_to(to, from))
            .map(|(from, to, name)| format!("{} -> {} ({name})", short(from), short(to)))
            .collect()
    }
}

#[test]
fn no_shipped_crate_has_an_import_circle() -> Result<()> {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("");
    let (mut circular, mut importers) = (Vec::new(), 0);
    for folder in fs::read_dir(workspace.join("crates"))?.chain(fs::read_dir(workspace.join("bins"))?) {
        let folder = folder?.path();
        if fs::read_to_string(folder.join("Cargo.toml"))?.contains("publish = false") {
            continue;
        }
        for root in ["src/lib.rs", "src/main.rs"].map(|it| folder.join(it)).iter().filter(|it| it.exists()) {
            let modules = Crate::read(root)?;
            importers += modules.imports().len();
            circular.extend(modules.circular_imports(&workspace));
        }
    }
    ensure!(importers > 100, "only {importers} files seem to import anything");
    ensure!(circular.is_empty(), "these imports form circles:\n{}", circular.join("\n"));
    Ok(())
}

#[test]
fn a_circle_is_found_however_it_is_written() -> Result<()> {
    // `a` imports from `b/c.rs`, which `b` and the root pass on.
    const ROOT: &str = "mod a; mod b; pub use a::{A, a}; pub use b::*; pub struct Root;";
    const A: &str = "use crate::C; pub struct A; pub fn a() {}";
    for (more_in_root, in_c, imports_in_circles) in [
        ("", "", 0),
        ("", "use crate::Root;", 0),
        ("", "/// [`crate::A`]\nfn f(a: u8) { x.a(); \"crate::A\"; }", 0),
        ("", "#[cfg(test)] mod tests { use crate::A; }", 0),
        ("", "use crate::a::A;", 2),
        ("", "use crate::{A as Other, Root};", 2),
        ("", "use super::super::a::{self}; type T = a::A;", 2),
        ("", "use crate::a::*; type T = A;", 2),
        ("", "pub use crate::A;", 2),
        ("", "fn f() { println!(\"{:?}\", crate::a()); }", 2),
        ("", "mod inner { use crate::A; }", 2),
        ("fn f(_: A) {}", "use crate::Root;", 3),
        ("fn f() { self::a::a() }", "use crate::Root;", 3),
    ] {
        let folder = tempfile::tempdir()?;
        fs::create_dir(folder.path().join("b"))?;
        for (file, text) in [
            ("lib.rs", format!("{ROOT} {more_in_root}")),
            ("a.rs", A.into()),
            ("b/mod.rs", "mod c; pub(crate) use self::c::C;".into()),
            ("b/c.rs", format!("pub struct C; {in_c}")),
        ] {
            fs::write(folder.path().join(file), text)?;
        }
        let found = Crate::read(&folder.path().join("lib.rs"))?.circular_imports(folder.path());
        assert_eq!(found.len(), imports_in_circles, "{more_in_root} {in_c}: {found:?}");
    }
    Ok(())
}
