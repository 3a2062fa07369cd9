//! Every CPU target's folds against the meaning of their orders.

use libtest_mimic::{Arguments, Completion, Trial};
use qfuse::{Graph, Isa, Target};
use qfuse_ir::DType;
use qfuse_ir::fold::Order;

const ADD: &str = "add(a0,b0)";
/// Two parts, a start from zero, and a count.
const MOMENTS: &str = "0;add(a0,div(sub(b0,a0),add(na,nb)));fma(sub(b0,a0),b0,add(a1,b1))";

fn orders() -> Vec<String> {
    let in_turn = |length| format!("{length}/<0::{length}:1:1:{MOMENTS}");
    let mut orders = [1, 2, 33, 41, 1000, 300_000].map(in_turn).to_vec();
    orders.extend([
        format!("96/8<0:1:12:8:1:{ADD}/4<0:1:2:4:12:{ADD}/<0::4:1:24:{ADD}"),
        format!("120/3x5<0:40x1:8:5:1:{MOMENTS}/<0::15:1:8:{MOMENTS}"),
        format!("203/4<0:1:50:4:1:{ADD}|<200::3:1:1:{ADD}/<4::1:1:3:{ADD}&0::4:1:50:{ADD}"),
        format!("262144/4096<0:64:64:1:1:{ADD}/<0::4096:1:64:{MOMENTS}"),
    ]);
    orders
}

fn assert_folds(text: &str, [rows, columns]: [usize; 2], isa: Isa) {
    let order = Order::parse(text).expect("an order");
    let (length, part) = (order.length as usize, order.parts() - 1);
    let graph: Graph = format!(
        "%x: f32[{rows},{length},{columns}] = input
        %total: f32[{rows},1,{columns}] = fold %x part={part} order={text}
        output %total"
    )
    .parse()
    .unwrap();
    let element = |n: usize| ((n * 7919 % 1009) as f32 - 500.0) / (1 + n % 13) as f32;
    let input: Vec<u8> =
        (0..rows * length * columns).flat_map(|n| element(n).to_le_bytes()).collect();
    let mut output = vec![0; 4 * rows * columns];
    qfuse::compile(&graph, Target::Cpu(isa)).unwrap().run(&[&input], &mut [&mut output]).unwrap();
    for (n, actual) in output.chunks(4).enumerate() {
        let first = n / columns * length * columns + n % columns;
        let elements =
            (0..length).map(|turn| [element(first + turn * columns).to_bits().into(), 0]);
        let expected = order.eval(DType::F32, elements.collect())[part] as u32;
        assert_eq!(actual, expected.to_le_bytes(), "result {n} of {rows} x {columns}, by {text}");
    }
}

fn main() {
    let trial = |isa: Isa| {
        Trial::ignorable_test(format!("folds::{isa}"), move || {
            if !isa.is_available() {
                return Ok(Completion::ignored_with(format!("this processor lacks {isa}")));
            }
            for text in orders() {
                let shapes = [[1, 1], [3, 1], [37, 1], [1, 19], [2, 64]];
                let is_long = Order::parse(&text).is_some_and(|order| order.length > 1000);
                let shapes = &shapes[..if is_long { 2 } else { shapes.len() }];
                shapes.iter().for_each(|&shape| assert_folds(&text, shape, isa));
            }
            Ok(Completion::Completed)
        })
    };
    libtest_mimic::run(&Arguments::from_args(), Isa::ALL.map(trial).into()).exit();
}
