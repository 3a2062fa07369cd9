//! Where a tensor's elements lie in memory.

/// Sizes and strides, both counted in elements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The extent of each dimension.
    pub shape: Vec<i64>,
    /// The step along each dimension. It is never negative.
    pub strides: Vec<i64>,
}

impl Layout {
    /// The row-major layout.
    pub fn contiguous(shape: &[i64]) -> Layout {
        Layout::dense(shape, (0..shape.len()).rev())
    }

    /// The layout without gaps whose dimensions vary in `order`, fastest first.
    pub fn dense(shape: &[i64], order: impl IntoIterator<Item = usize>) -> Layout {
        let mut strides = vec![0; shape.len()];
        let mut step = 1i64;
        for dim in order {
            strides[dim] = step;
            step = step.saturating_mul(shape[dim].max(1));
        }
        Layout { shape: shape.to_vec(), strides }
    }

    /// The number of elements.
    pub fn numel(&self) -> i64 {
        self.shape.iter().product()
    }

    /// The number of elements from the first to one past the last.
    pub fn span(&self) -> i64 {
        if self.shape.contains(&0) {
            return 0;
        }
        self.dims()
            .fold(1, |span, (size, stride)| span.saturating_add((size - 1).saturating_mul(stride)))
    }

    /// Each dimension's size and stride.
    pub fn dims(&self) -> impl DoubleEndedIterator<Item = (i64, i64)> + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the elements lie without gaps, with the dimensions in `order`, fastest first.
    pub fn is_dense_in(&self, order: impl IntoIterator<Item = usize>) -> bool {
        let mut step = 1;
        order.into_iter().filter(|&dim| self.shape[dim] != 1).all(|dim| {
            let fits = self.strides[dim] == step;
            step *= self.shape[dim];
            fits
        })
    }

    /// Whether the layout is row-major. An empty tensor is.
    pub fn is_contiguous(&self) -> bool {
        self.numel() == 0 || self.is_dense_in((0..self.shape.len()).rev())
    }

    /// Whether the elements lie without gaps or overlap, in any order of dimensions.
    pub fn is_dense(&self) -> bool {
        let mut order: Vec<usize> = (0..self.shape.len()).collect();
        order.sort_by_key(|&dim| self.strides[dim]);
        self.numel() == 0 || self.is_dense_in(order)
    }

    /// Whether two elements may share an address: some dimension doesn't step over all faster ones.
    pub fn may_overlap(&self) -> bool {
        let mut dims: Vec<_> = self.dims().filter(|&(size, _)| size > 1).collect();
        dims.sort_by_key(|&(_, stride)| stride);
        let mut last = 0i64;
        self.numel() > 0
            && dims.into_iter().any(|(size, stride)| {
                let within = stride <= last;
                last = last.saturating_add((size - 1).saturating_mul(stride));
                within
            })
    }

    /// The order that undoes a [permutation](Layout::permute).
    pub fn undoing(order: &[usize]) -> Vec<usize> {
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_by_key(|&dim| order[dim]);
        inverse
    }

    /// The dimensions in `order`.
    pub fn permute(&self, order: &[usize]) -> Layout {
        let pick = |values: &[i64]| order.iter().map(|&dim| values[dim]).collect();
        Layout { shape: pick(&self.shape), strides: pick(&self.strides) }
    }

    /// The same elements in row-major order under another shape, if strides can describe them.
    pub fn reshape(&self, shape: &[i64]) -> Option<Layout> {
        if self.shape.is_empty() || self.numel() == 0 {
            return Some(if shape == self.shape {
                self.clone()
            } else {
                Layout::contiguous(shape)
            });
        }
        // A run is a stretch of dimensions that step evenly: (elements, stride), innermost first.
        let mut runs: Vec<(i64, i64)> = Vec::new();
        for (size, stride) in self.dims().rev() {
            match runs.last_mut() {
                Some((length, step)) if size == 1 || stride == *length * *step => *length *= size,
                _ => runs.push((size, stride)),
            }
        }
        let mut strides = vec![0; shape.len()];
        let mut left = shape.len();
        for (length, step) in runs {
            let mut covered = 1;
            while left > 0 && (covered < length || shape[left - 1] == 1) {
                left -= 1;
                strides[left] = covered * step;
                covered *= shape[left];
            }
            if covered != length {
                return None;
            }
        }
        (left == 0).then(|| Layout { shape: shape.to_vec(), strides })
    }
}
