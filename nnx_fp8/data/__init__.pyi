from .text import TextData as TextData
from .text import load_text as load_text
from .tokenizer import Tokenizer as Tokenizer
from .tokenizer import load_tokenizer as load_tokenizer
from .windows import text_batches as text_batches
from .windows import text_eval_batches as text_eval_batches
