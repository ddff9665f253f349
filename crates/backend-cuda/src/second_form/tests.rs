//! The rules, on PTX written by hand.

use super::fusion::FUSABLE;
use super::rewrite::{OPENING, rewrite};
use crate::ptx::Module;
use crate::transfers;

const HEADER: &str = ".version 8.0\n.target sm_90\n.address_size 64\n";
const REGISTERS: &str = ".reg .b32 a, b, c, t, u, %r<9>; .reg .b64 at; .reg .b16 h; .reg .pred p;";

fn form(text: &str) -> Result<String, &str> {
    rewrite(&Module::parse(text).ok_or("unreadable")?, "k")
}

fn kernel(outside: &str, body: &str) -> String {
    format!("{HEADER}{outside}\n.visible .entry k(.param .u64 x) {{ {REGISTERS} {body} ret; }}")
}

/// Each body with the reason why it is unfit, or with nothing.
#[track_caller]
fn expect(cases: &[(&str, &str)]) {
    for (body, reason) in cases {
        assert_eq!(form(&kernel("", body)).err().unwrap_or_default(), *reason, "{body}");
    }
}

#[test]
fn a_form_has_only_its_kernel_and_opens_with_the_wait() {
    let text = "//\n.version 7.0\n.target sm_80\n.address_size 64
        .global .u32 counter;
        .global .b8 __cudart_table[2] = {1, 2};
        .extern .shared .align 16 .b8 dynamic[];
        .shared .b8 unused[4];
        .extern .func (.param .b32 r) vprintf (.param .b64 a);
        .func f() { { ret; } }
        .entry k2() { red.global.add.u32 [counter], 1; }
        .entry k(.param .u64 x) .maxntid 64, 1, 1 {
            .reg .b32 %r<2>;
        again:
            ld.global.nc.L2::128B.u32 %r1, [__cudart_table+-0];
            st.shared.u32 [dynamic + (1<<2)], %r1;
            bra again;
        }";
    let expected = format!(
        ".version 7.8\n.target sm_90\n.address_size 64\n.global .b8 __cudart_table[2] = {{1, 2}};\n\
         .extern .shared .align 16 .b8 dynamic[];\n\
         .visible .entry k(.param .u64 x) .maxntid 64, 1, 1\n{{\n{OPENING}.reg .b32 %r<2>;\nagain:\n\
         ld.global.L2::128B.u32 %r1, [__cudart_table+-0];\nst.shared.u32 [dynamic + (1<<2)], %r1;\n\
         bra again;\n}}\n"
    );
    assert_eq!(form(text).unwrap(), expected);
}

#[test]
fn comments_strings_and_spacing_hide_nothing_and_show_nothing() {
    let outside = ".file 1 \"/* caf\u{e9} \\\" { .entry k() \\\\\", 12, 34 // .entry k() {\n\
                   .section .debug_str { $L__s: .b8 95, 0 } /* } \n .entry k() { */";
    let body =
        ".loc 1 2 3, function_name $L__s + 4, inlined_at 1 5 6 @ ! p ld /* .volatile; */ .global
        .nc\t.u32 a, [at]; // call f; }\n{ { .pragma \"nounroll; } //\"; } } .loc 1 2 3\n end :";
    let text = kernel(outside, body);
    for text in [text.replace('\n', "\r\n"), format!("{text} // the end"), text] {
        let form = form(&text).unwrap();
        let kept =
            "@ ! p ld .global .u32 a, [at];\n{\n{\n.pragma \"nounroll; } //\";\n}\n}\nend :\n";
        assert!(form.ends_with(&format!("{kept}ret;\n}}\n")), "{form}");
    }
    expect(&[
        (".loc 1 2 3 ld .volatile/**/.global.u32 a, [at];", "volatile"),
        ("{ here: { @!p nanosleep.u32 a; } }", "nanosleep"),
        (".pragma \"//\"; membar.gl;", "membar"),
    ]);
}

#[test]
fn text_cut_anywhere_gives_no_form() {
    let text = kernel(".file 1 \"\u{e9}\" /* \u{e9} */", ".loc 1 2 3 mov.b32 {h, h}, a;");
    assert!(form(&text).is_ok());
    assert!(text.char_indices().all(|(end, _)| form(&text[..end]).is_err()));
}

#[test]
fn a_target_is_raised_only_where_that_means_the_same() {
    let with = |old, new| form(&kernel("", "").replace(old, new)).map_err(str::to_owned);
    assert!(with("sm_90", "sm_90a").unwrap().starts_with(".version 8.0\n.target sm_90a\n"));
    assert!(with("sm_90", "sm_70").unwrap().starts_with(HEADER));
    assert_eq!(with("sm_90", "sm_61").unwrap_err(), "sm_61");
    assert_eq!(with("sm_90", "sm_90, debug").unwrap_err(), "debug");
    assert_eq!(with(".address_size 64", "").unwrap_err(), ".address_size");
    assert_eq!(with("x) {", "x) .explicitcluster {").unwrap_err(), ".explicitcluster");
    assert_eq!(with("x) {", "x) .reqnctapercluster 2 {").unwrap_err(), ".reqnctapercluster");
    assert_eq!(with(".param .u64", ".param .texref").unwrap_err(), ".texref");
}

#[test]
fn a_kernel_that_could_wait_for_other_work_or_for_time_is_unfit() {
    expect(&[
        ("ld.volatile.u32 a, [at];", "volatile"),
        ("ld.relaxed.gpu.global.u32 a, [at];", "relaxed"),
        ("ld.acquire.sys.u32 a, [at];", "acquire"),
        ("ld.global.cv.u32 a, [at];", "cv"),
        ("ld.global.cg.u32 a, [at];", "cg"),
        ("ld.global.L1::no_allocate.u32 a, [at];", "L1"),
        ("ld.shared::cluster.u32 a, [at];", ".shared::cluster"),
        ("atom.global.add.u32 a, [at], 1; st.global.u32 [at], a;", "atom"),
        ("atom.cas.b32 a, [at], a, 1;", "atom"),
        ("fence.acq_rel.gpu;", "fence"),
        ("mov.u32 a, %clock;", "%clock"),
        ("mov.u64 at, %globaltimer;", "%globaltimer"),
        ("mov.u32 a, %envreg1;", "%envreg1"),
        ("mov.u32 a, %clusterid.x;", "%clusterid"),
        ("barrier.cluster.wait;", ".cluster"),
        ("mbarrier.try_wait.shared.b64 p, [a], at;", "mbarrier"),
        ("griddepcontrol.wait;", "griddepcontrol"),
        ("{ .param .b32 q; call.uni f, (); }", "call"),
        ("tex.1d.v4.f32.s32 {a, b, c, t}, [at, {u}];", "tex"),
        ("novelty.b32 a;", "novelty"),
        ("atom.global.add.u32 %r1, [at], 1; red.add.u32 [at], 1; st.volatile.u32 [at], a;", ""),
        ("ld.volatile.shared.u32 a, [at]; atom.shared::cta.inc.u32 b, [at], b; bar.sync 0;", ""),
        ("ld.global.nc.L1::no_allocate.v2.u32 {a, b}, [at]; mov.u32 c, %tid.x;", ""),
    ]);
}

#[test]
fn a_kernel_that_names_a_variable_of_its_module_is_unfit() {
    for (outside, name) in [
        (".global .u32 v;", "v"),
        (".const .u32 v = 1;", "v"),
        (".global .b8 $str[1] = {0};", "$str"),
        (".extern .global .u32 __cudart_v;", "__cudart_v"),
        (".func v() { ret; }", "v"),
        ("", "k"),
    ] {
        assert_eq!(form(&kernel(outside, &format!("mov.u64 at, {name};"))), Err(name));
        assert!(form(&kernel(outside, "")).is_ok());
    }
    expect(&[(".global .u32 v;", ".global")]);
}

#[test]
fn a_product_that_could_be_fused_is_unfit() {
    for path in [
        "mov.b32 u, t;",
        "neg.f32 u, t;",
        "max.f32 u, t, t;",
        "mul.rn.f32 u, t, 0f3F800000;",
        "shfl.sync.bfly.b32 u|p, t, 0, 31, -1;",
        "mov.b64 at, {t, a}; mov.b64 {u, b}, at;",
        "st.local.f32 [at], t; ld.local.f32 u, [at];",
        "cvt.ftz.f32.f32 u, t;",
    ] {
        let (product, sum) = ("mul.f32 t, a, b;", "sub.f32 c, c, u;");
        expect(&[
            (&format!("{product} {path} {sum}"), FUSABLE),
            (&format!("loop: {sum} {path} {product} bra loop;"), FUSABLE),
            (&format!("mul.rn.f32 t, a, b; {path} {sum}"), ""),
            (&format!("{product} {path} sub.rn.f32 c, c, u;"), ""),
        ]);
    }
    expect(&[
        ("{ mul.bf16 h, h, h; } { add.bf16 h, h, h; }", FUSABLE),
        ("div.full.f32 t, a, b; add.f32 u, t, c;", FUSABLE),
        ("rcp.approx.f32 t, a; add.f32 u, t, c;", FUSABLE),
        ("mul.f32 t, a, b; mul.f32 u, t, 0f40000000;", FUSABLE),
        ("mul.f32 t, a, b; mul.f32 u, t, -0.25;", FUSABLE),
        ("mov.b32 c, -1073741824; mul.f32 t, a, b; mul.f32 u, c, t;", FUSABLE),
        ("mul.f32 t, a, b; mul.f32 u, t, 0f40400000;", ""),
        ("mul.f32 t, a, b; add.rn.f32 u, t, c; add.f32 c, c, u;", ""),
        ("add.f32 t, a, b; mul.f32 u, t, c;", ""),
        ("div.rn.f32 t, a, b; add.f32 u, t, c;", ""),
        ("mul.f32 t, a, b; fma.rn.f32 u, a, b, t; add.f32 c, c, u;", ""),
        ("mul.f32 t, a, b; cvt.rn.f16.f32 h, t; add.f16 h, h, h;", ""),
        ("mul.lo.s32 t, a, b; add.s32 u, t, c;", ""),
    ]);
}

#[test]
fn the_transfer_kernels_are_fit() {
    let text = transfers::ptx_for_overlap();
    let module = Module::parse(&text).unwrap();
    let names = streamfence_core::backend::support::Transfers::NAMES;
    assert!(module.kernels().map(|(name, _)| name).eq(names));
    names.iter().for_each(|name| _ = rewrite(&module, name).unwrap());
}
