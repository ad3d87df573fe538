from sglang.srt.models.bert import BertModel

EntryClass = BertModel
