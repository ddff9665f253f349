//! Steering a source round the branches that only NVIDIA can run.
//!
//! `#if __CUDA_ARCH__ >= 800` guards portable code in one place and inline PTX in the next, so no
//! one value of the macro suits both. Each conditional is judged by itself. Lines keep their numbers.

use std::ops::Range;

const MACROS: [&str; 2] = ["__CUDA_ARCH__", "__CUDACC__"];
const NVIDIA_ONLY: [&str; 12] = [
    "nvcuda",
    "wmma::",
    "<mma.h",
    "\"mma.h",
    "cuda_pipeline",
    "__pipeline_",
    "<cub/",
    "cub::",
    "<thrust/",
    "thrust::",
    "__isShared",
    "__cvta_",
];
/// These are portable only with the ending `n`.
const DIRECTED: [&str; 7] =
    ["__dadd_r", "__dsub_r", "__dmul_r", "__ddiv_r", "__drcp_r", "__dsqrt_r", "__fma_r"];
/// How AMD's own instructions begin.
const AMD: [&str; 7] = ["v_", "s_", "ds_", "buffer_", "flat_", "global_", "scratch_"];

/// Whether a branch is avoided only if its conditional has another to take.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Alternative {
    Needed,
    Optional,
}

struct Branch<'a> {
    keyword: &'a str,
    /// From the keyword to the end of the line.
    directive: Range<usize>,
    tests_macro: bool,
    needs_nvidia: bool,
}

pub(super) fn steer(text: &str, alternative: Alternative) -> String {
    let (mut open, mut edits) = (Vec::<Vec<Branch<'_>>>::new(), Vec::new());
    for line in lines(text) {
        let content = &text[line.clone()];
        let directive = content.trim_start().strip_prefix('#').unwrap_or_default().trim_start();
        let keyword =
            directive.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
        let branch = Branch {
            keyword,
            directive: line.end - directive.len()..line.end,
            tests_macro: keyword != "else" && MACROS.iter().any(|name| directive.contains(name)),
            needs_nvidia: false,
        };
        match keyword {
            "if" | "ifdef" | "ifndef" => open.push(vec![branch]),
            "elif" | "else" => {
                open.last_mut().into_iter().zip([branch]).for_each(|(c, b)| c.push(b))
            }
            "endif" => edits.extend(avoid(text, &open.pop().unwrap_or_default(), alternative)),
            _ if needs_nvidia(content, &text[line.start..]) => {
                let guard =
                    open.iter_mut().rfind(|branches| branches.iter().any(|b| b.tests_macro));
                if let Some(branch) = guard.and_then(|branches| branches.last_mut()) {
                    branch.needs_nvidia = true;
                }
            }
            _ => {}
        }
    }
    edits.sort_by_key(|(range, _)| range.start);
    let mut text = text.to_owned();
    edits.into_iter().rev().for_each(|(range, directive)| text.replace_range(range, &directive));
    text
}

/// New directives for one conditional, if it has a branch to avoid.
fn avoid(
    text: &str,
    branches: &[Branch<'_>],
    alternative: Alternative,
) -> Vec<(Range<usize>, String)> {
    if alternative == Alternative::Needed && branches.iter().all(|branch| branch.needs_nvidia) {
        return Vec::new();
    }
    let else_needs_nvidia = branches.iter().any(|b| b.keyword == "else" && b.needs_nvidia);
    let edits = branches.iter().filter(|branch| branch.tests_macro).filter_map(|branch| {
        let old = &text[branch.directive.clone()];
        let new = if branch.needs_nvidia {
            let keyword = if branch.keyword == "elif" { "elif" } else { "if" };
            // A comment may begin on this line and end on a later one.
            let comment =
                old.rfind("/*").filter(|&at| !old[at..].contains("*/")).map_or("", |_| "/*");
            format!("{keyword} 0 {}{comment}", "\\\n".repeat(old.matches('\n').count()))
        } else if else_needs_nvidia {
            MACROS.iter().fold(old.to_owned(), |old, name| old.replace(name, "__SF_UNDEFINED"))
        } else {
            return None;
        };
        Some((branch.directive.clone(), new))
    });
    edits.collect()
}

/// Lines without their ends. One that ends in a backslash goes on.
fn lines(text: &str) -> impl Iterator<Item = Range<usize>> {
    let ends = text.match_indices('\n').map(|(at, _)| at);
    let ends = ends.filter(|&at| !text[..at].trim_end_matches('\r').ends_with('\\'));
    ends.chain([text.len()]).scan(0, |start, end| Some(std::mem::replace(start, end + 1)..end))
}

/// `rest` is the text from the start of the line, since an `asm` may have its string on the next.
fn needs_nvidia(line: &str, rest: &str) -> bool {
    let code = line.split("//").next().unwrap_or_default();
    names_nvidias_own(code) || code.match_indices("asm").any(|(at, _)| ptx_at(rest, at).is_some())
}

/// Whether some code, or a compiler's log, has a name that only NVIDIA's compilers know.
pub(super) fn names_nvidias_own(text: &str) -> bool {
    let is_directed =
        |start| text.split(start).skip(1).any(|rest| rest.starts_with(['z', 'u', 'd']));
    NVIDIA_ONLY.iter().any(|word| text.contains(word)) || DIRECTED.into_iter().any(is_directed)
}

/// Clang refuses PTX's constraints even in a function that nothing calls. This puts a macro in its
/// place, which is an error only where a kernel reaches it.
pub(super) fn defer_ptx(text: &str) -> String {
    let (mut deferred, mut copied) = (String::new(), 0);
    for keywords in text.match_indices("asm").filter_map(|(at, _)| ptx_at(text, at)) {
        let gaps = text[keywords.clone()].matches(['\\', '\r', '\n']);
        deferred
            .extend([&text[copied..keywords.start], "__streamfence_ptx"].into_iter().chain(gaps));
        copied = keywords.end;
    }
    deferred + &text[copied..]
}

/// If the `asm` at `at` begins a statement of PTX, gives its keywords, up to the bracket.
fn ptx_at(text: &str, at: usize) -> Option<Range<usize>> {
    let is_gap = |c: char| c.is_whitespace() || c == '\\';
    let before = text[..at].trim_end_matches('_');
    let rest = text[at..].strip_prefix("asm")?.trim_start_matches('_').trim_start_matches(is_gap);
    let qualifier = rest.trim_start_matches('_').strip_prefix("volatile");
    let rest =
        qualifier.map_or(rest, |rest| rest.trim_start_matches('_').trim_start_matches(is_gap));
    let code = rest.strip_prefix('(')?.trim_start_matches(is_gap);
    // An empty one only holds the compiler back.
    let is_harmless = code.strip_prefix('"').is_some_and(|code| {
        code.starts_with('"') || AMD.iter().any(|start| code.trim_start().starts_with(start))
    });
    let is_keyword = !before.ends_with(char::is_alphanumeric);
    (is_keyword && !is_harmless).then_some(before.len()..text.len() - rest.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_branch_with_ptx_and_an_alternative_is_avoided() {
        for (text, expected) in [
            (
                "#if __CUDA_ARCH__ > 1 \\\n && A\n__asm__(\n\"x\");\n# elif __CUDA_ARCH__\nb\n#endif",
                "#if 0 \\\n\n__asm__(\n\"x\");\n# elif __CUDA_ARCH__\nb\n#endif",
            ),
            (
                "#ifndef __CUDA_ARCH__\na\n#else\n#if B\nasm volatile(\"x\");\n#endif\n#endif",
                "#ifndef __SF_UNDEFINED\na\n#else\n#if B\nasm volatile(\"x\");\n#endif\n#endif",
            ),
        ] {
            assert_eq!(steer(text, Alternative::Needed), expected);
        }
        for text in [
            "#if __CUDA_ARCH__\nasm(\"x\");\n#endif",
            "#if __CUDA_ARCH__\nasm(\"x\");\n#else\nasm(\"y\");\n#endif",
            "#if __CUDA_ARCH__\nasm(\"\"); plasma(); chasm(1); // asm(\"x\")\n#else\n#endif",
            "#if A\nasm(\"x\");\n#else\n#endif",
            "#endif\n#else\nasm é\n#",
        ] {
            assert_eq!(steer(text, Alternative::Needed), text);
        }
    }

    #[test]
    fn ptx_is_deferred_and_amds_assembly_is_kept() {
        let kept = r#"asm("s_nop 0"); asm volatile("" ::: "memory"); my_asm("x"); asm"#;
        let text = format!("__asm__ \\\n __volatile__ (\"ld\"); asm(TEXT); {kept}");
        let expected = format!("__streamfence_ptx\\\n(\"ld\"); __streamfence_ptx(TEXT); {kept}");
        assert_eq!(defer_ptx(&text), expected);
    }
}
